#pragma once

// Everything but the optional components, which have headers of their own: <stint/comm/nccl.hpp>.

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/comm/host.hpp>
#include <stint/comm/reducer.hpp>
#include <stint/comm/store_bootstrap.hpp>
#include <stint/data/sampler.hpp>
#include <stint/device/buffer.hpp>
#include <stint/job/job.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/launch/launcher.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/ledger.hpp>
#include <stint/metrics/mfu.hpp>
#include <stint/store/directory.hpp>
