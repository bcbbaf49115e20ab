#include <stint/job/control.ipp>
