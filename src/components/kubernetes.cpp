#include <stint/topology/kubernetes.ipp>
