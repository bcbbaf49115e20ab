#include <stint/topology/describe.ipp>
#include <stint/topology/files.ipp>
