#include <stint/health/checks.ipp>
