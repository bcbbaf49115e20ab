#include <stint/control/commands.ipp>
#include <stint/elastic/checkpointing.ipp>
#include <stint/elastic/metrics.ipp>
#include <stint/elastic/recovery.ipp>
#include <stint/elastic/snapshots.ipp>
#include <stint/elastic/watchdog.ipp>
#include <stint/health/corruption.ipp>
#include <stint/health/monitoring.ipp>
