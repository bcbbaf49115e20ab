#include <iostream>
#include <stint/store/etcd.hpp>

int main() { std::cout << stint::etcd_store{"etcd://localhost:2379/job", {}}.locate("key"); }
