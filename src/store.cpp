#include <stint/store/cached.ipp>
#include <stint/store/directory.ipp>
#include <stint/store/encrypted.ipp>
