#include <stint/parallel/detail/array_queue.ipp>
#include <stint/parallel/detail/pipeline_plan.ipp>
#include <stint/parallel/pipeline_schedule.ipp>
