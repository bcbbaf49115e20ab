#include <stint/job/detail/session.ipp>
