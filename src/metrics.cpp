#include <stint/health/dump.ipp>
#include <stint/metrics/event_log.ipp>
