#include <stint/store/directory.ipp>
