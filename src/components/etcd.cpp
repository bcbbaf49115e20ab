#include <stint/store/etcd.ipp>
