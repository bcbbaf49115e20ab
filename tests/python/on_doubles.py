"""Drives the native module for GPUs over the doubles, where PyTorch has no CUDA of its own.

It counts steps in the GPU's memory, on a borrowed stream. Rank 1 dies once, in step 20.
"""

import ctypes
import importlib.machinery
import os
import signal
import sys
import types

# The package itself would import PyTorch, and with it the real CUDA.
package = sys.modules["stint"] = types.ModuleType("stint")
package.__path__ = importlib.machinery.PathFinder.find_spec("stint").submodule_search_locations
native = importlib.import_module("stint._nccl")
cuda = ctypes.CDLL(None)
job = native.Job({}, [("data", 0)], {}, None, lambda ranks: None)
memory, stream, count = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int64()
size, TO_ANY = ctypes.c_size_t(8), 4
assert cuda.cudaMalloc(ctypes.byref(memory), size) == 0
assert cuda.cudaStreamCreateWithFlags(ctypes.byref(stream), 1) == 0
state, aborts = native.State(), []
state.add("count", (memory.value, 1, "I64"), [1], [0], [1], [])


def copy(target, source):
    assert cuda.cudaMemcpyAsync(target, source, size, TO_ANY, stream) == 0
    assert cuda.cudaStreamSynchronize(stream) == 0


def update():
    copy(ctypes.byref(count), memory)
    count.value += 1
    copy(memory, ctypes.byref(count))


def body(gen):
    assert gen.broadcast(f"rank {gen.rank}") == "rank 0"
    gen.watch("PyTorch's groups", lambda: aborts.append(gen))
    gen.restore(state, None)
    while gen.steps_remain(40):
        if (gen.number, gen.rank, gen.step) == (1, 1, 20):
            os.kill(os.getpid(), signal.SIGKILL)
        gen.commit(stream.value, update, False, native.Report(1.0, False, 0))
    print(f"counted {count.value} after {len(aborts)} aborts", flush=True)


copy(memory, ctypes.byref(count))
job.run(body)
job.close()
