#include <stint/job/options.ipp>
#include <stint/launch/launcher.ipp>
