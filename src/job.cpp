#include <stint/elastic/detail/groups/group_hooks.ipp>
#include <stint/job/detail/generation_impl.ipp>
#include <stint/job/detail/job_impl.ipp>
#include <stint/job/detail/step.ipp>
