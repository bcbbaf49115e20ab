#include <stint/topology/binding.ipp>
#include <stint/topology/discovery.ipp>
