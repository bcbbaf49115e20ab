#pragma once

// The backend of a program that is built once for each.

#include <stint/stint.hpp>

#include "mirrored.hpp"

#ifdef ON_NCCL
#include <stint/comm/nccl.hpp>
using backend = stint::nccl;
#else
using backend = stint::host;
#endif

using device_type = backend::device_type;
using stream_type = device_type::stream;

template <class T>
using device_array = mirrored<device_type, T>;
