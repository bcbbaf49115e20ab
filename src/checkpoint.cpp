#include <stint/checkpoint/catalog.ipp>
#include <stint/checkpoint/detail/load/loader.ipp>
#include <stint/checkpoint/detail/save/saver.ipp>
#include <stint/checkpoint/pretrained.ipp>
