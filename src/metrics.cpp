#include <stint/elastic/dump.ipp>
#include <stint/metrics/event_log.ipp>
#include <stint/metrics/ledger.ipp>
