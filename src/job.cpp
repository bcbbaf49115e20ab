#include <stint/job/detail/commit.ipp>
#include <stint/job/detail/generation_impl.ipp>
#include <stint/job/detail/job_impl.ipp>
#include <stint/job/detail/restore.ipp>
#include <stint/job/detail/saves.ipp>
