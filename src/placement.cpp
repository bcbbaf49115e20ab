#include <stint/topology/placement.ipp>
