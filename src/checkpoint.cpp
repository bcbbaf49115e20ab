#include <stint/checkpoint/catalog.ipp>
#include <stint/checkpoint/detail/loader.ipp>
#include <stint/checkpoint/detail/saver.ipp>
#include <stint/checkpoint/pretrained.ipp>
