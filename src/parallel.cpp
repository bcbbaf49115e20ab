#include <stint/parallel/detail/array_op.ipp>
