#include <stint/topology/files.ipp>
