"""What the kit runs, the most important first."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from kit import verdicts
from kit.verdicts import Ending, Verdict
from stint_job import BIN, ROOT


@dataclass(frozen=True)
class Command:
    """It runs in an empty folder of its own, which is also its TMPDIR."""

    words: Sequence[object]
    judge: Callable[[Ending], Verdict]
    variables: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float  # After these it counts as hung.
    command: Command
    shares_host: bool = False  # Whether it may run beside its neighbours that say the same.


# A host with two GPUs, for `stint`, which loads NVIDIA's libraries at run time.
DOUBLES_FOR_COMMAND = {
    "LD_PRELOAD": "libgpu_doubles.so libnvml_double.so",
    "NVML_DOUBLE_FILE": ROOT / "tests/topology/superchip.smi.xml",
    "HWLOC_XMLFILE": ROOT / "tests/topology/superchip.hwloc.xml",
}


def all_parts(doubles: bool, gpus: int = 0) -> list[Part]:
    """`gpus` is the number that CUDA shows on the host."""
    backend = "doubles" if doubles else "cuda"

    def suite(name: str) -> Command:
        words = [BIN / f"gpu_tests_{backend}", f"--test-suite={name}", "--duration"]
        return Command(words, verdicts.of_doctest, {"DOUBLES_WARP": 32})

    def script(path: str, selection: str = "") -> Command:
        flags = ["-vv", "-rfEs", "--capture=no", "--basetemp=pytest", "--durations=0"]
        words = [sys.executable, "-m", "pytest", ROOT / "tests" / path, "-k", selection, *flags]
        return Command(words, verdicts.of_pytest, {"STINT_TEST_BACKEND": backend})

    def stint(name: str, judge: Callable[[Ending], Verdict]) -> Command:
        return Command(
            [BIN / "stint", name, "--json"], judge, DOUBLES_FOR_COMMAND if doubles else {}
        )

    def bench(*rows: str) -> Command:
        words = [sys.executable, ROOT / "bench/gpu.py", "--only", *rows, "--json"]
        mode = ["--rehearse"] if doubles else []
        # The benchmark deletes its run directories, even after a failure.
        return Command([*words, *mode], verdicts.of_benchmark, {"STINT_FAILED_RUNS": "failed"})

    def shared(name: str, seconds: float, command: Command) -> Part:
        return Part(name, seconds, command, shares_host=True)

    return [
        Part("train_gpt", 120, script("gpu/test_main_job.py")),
        shared("nccl", 180, suite("nccl")),
        shared("nccl_native", 120, suite("nccl_native")),
        shared("nccl_order", 120, suite("nccl_order")),
        shared("pipeline", 120, suite("pipeline")),
        shared("experts", 120, suite("experts")),
        shared("snapshots", 120, script("system/test_snapshots.py", "outlive_all or lost_rank")),
        shared("checkpoint", 60, suite("checkpoint")),
        shared("loading", 60, suite("loading")),
        shared("graphs", 120, script("gpu/test_frameworks.py", "killed and graph")),
        shared("kernels", 60, suite("kernels")),
        shared(
            "trainer", 90, script("gpu/test_trainer.py", "moves or (sharded and zero and tensor)")
        ),
        shared("layouts", 120, script("gpu/test_trainer.py", "all_components")),
        shared("pytorch", 180, script("system/training/test_python.py", "the_example")),
        Part("nccl_abort", 120, suite("nccl_abort")),
        Part(
            "discovery", 20, stint("topo", partial(verdicts.of_discovery, 2 if doubles else gpus))
        ),
        Part("check", 60, stint("check", verdicts.of_check)),
        Part("bench_snapshot", 120, bench("snapshot", "step_beside_snapshot")),
        Part("bench_save_stall", 120, bench("save_stall")),
        Part("bench_job_step", 60, bench("job_step")),
        Part("bench_enqueue", 60, bench("enqueue")),
        Part("bench_recovery", 150, bench("recovery")),
        Part("bench_train_gpt", 120, bench("train_gpt")),
    ]
