#include <stint/comm/host.ipp>
