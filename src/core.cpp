#include <stint/core/mesh.ipp>
#include <stint/core/state.ipp>
#include <stint/device/cpu.ipp>
#include <stint/launch/guarded_main.ipp>
