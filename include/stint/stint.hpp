#pragma once

// What every training program needs. <stint/comm/nccl.hpp> adds GPUs, <stint/data/data_loader.hpp>
// token files, <stint/job/control.hpp> the steering of a run from outside, and
// <stint/launch/launcher.hpp> the supervisor behind `stint run`.

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/comm/collectives.hpp>
#include <stint/comm/fixed_point.hpp>
#include <stint/comm/host.hpp>
#include <stint/comm/reducer.hpp>
#include <stint/comm/store_bootstrap.hpp>
#include <stint/data/sampler.hpp>
#include <stint/device/buffer.hpp>
#include <stint/device/digest.hpp>
#include <stint/health/checks.hpp>
#include <stint/job/job.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/ledger.hpp>
#include <stint/metrics/mfu.hpp>
#include <stint/parallel/expert_dispatch.hpp>
#include <stint/parallel/pipeline.hpp>
#include <stint/parallel/sharded_parameters.hpp>
#include <stint/store/directory.hpp>
