#include <stint/store/s3.ipp>
#include <stint/store/s3_options.ipp>
