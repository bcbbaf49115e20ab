#include <stint/metrics/event_log.ipp>
