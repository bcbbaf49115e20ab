"""Prints, as JSON, what the driver and the named libraries of NVIDIA's say about themselves.

It is a process of its own because a sick driver can hang its caller, and because the loader reads
LD_LIBRARY_PATH only when a process starts.
"""

import ctypes
import json
import sys
from pathlib import Path

NO_DEVICE, STUB_LIBRARY = 100, 34
VERSION_CALLS = ["cuDriverGetVersion", "cudaRuntimeGetVersion", "ncclGetVersion"]


def ask_driver() -> dict[str, object]:
    """A driver that fails for another reason than the lack of a GPU is a problem of the host."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"gpus": 0}
    count, name = ctypes.c_int(), ctypes.c_char_p(b"an unknown error")
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (0, NO_DEVICE, STUB_LIBRARY):
        return {"gpus": count.value}
    driver.cuGetErrorName(status, ctypes.byref(name))
    return {"problem": f"the driver fails with {(name.value or b'').decode()} ({status})"}


def describe(soname: str) -> dict[str, object]:
    try:
        library = ctypes.CDLL(soname)
    except OSError as problem:
        return {"problem": str(problem)}
    mapped = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    found: dict[str, object] = {"path": next((row[-1] for row in mapped if soname in row[-1]), "")}
    for call in filter(lambda each: hasattr(library, each), VERSION_CALLS):
        version = ctypes.c_int()
        library[call](ctypes.byref(version))
        found[call] = version.value
    return found


if __name__ == "__main__":
    libraries = {each: describe(each) for each in sys.argv[1:]}
    print(json.dumps(ask_driver() | {"libraries": libraries}))
