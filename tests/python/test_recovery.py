"""Ranks that are forks of this process, so that a replacement is there at once."""

import gc
import json
import os
import signal
import statistics
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stint
from jobs import refusal_of, run_ranks, start_rank, statuses
from stint_job import read_events

BATCH = 12


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()


def loss_of(model, step, index=0, count=1):
    inputs = torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(step)).double()
    share = inputs.tensor_split(count)[index]
    return (model(share) - share[:, :1]).square().sum() * count / BATCH


def plain_weights(steps):
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return [each.detach() for each in model.parameters()]


def distribute(model, layout):
    """Gives the model, and this rank's place among those that share a batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if layout == "ddp":
        return DistributedDataParallel(model), (rank, size)
    if layout == "fsdp":
        return fully_shard(model), (rank, size)
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "inner"))
    if layout == "hsdp":
        return fully_shard(model, mesh=mesh), (rank, size)
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"]), (rank // 2, size // 2)


def train(gen, layout, steps, in_step=lambda gen: None, kept=None):
    model, place = distribute(kept or make_model(), layout)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    gen.restore(model=model, optimizer=optimizer)
    for step in gen.steps(steps):
        optimizer.zero_grad()
        loss = loss_of(model, step, *place)
        in_step(gen)
        loss.backward()
        gen.commit(optimizer.step, loss=loss)
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(whole, plain_weights(steps), rtol=0, atol=1e-9)


def dies_once(folder, step, rank=0):
    def in_step(gen):
        if (gen.step, gen.rank) == (step, rank) and not (folder / "died").exists():
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return in_step


def keep_alive(start, ranks):
    """Replaces the processes that are killed, until the job ends."""
    processes = [start(rank) for rank in range(ranks)]
    deadline = time.monotonic() + 600
    while any(each.exitcode in (None, -signal.SIGKILL) for each in processes):
        assert time.monotonic() < deadline
        for rank, each in enumerate(processes):
            if each.exitcode == -signal.SIGKILL:
                processes[rank] = start(rank)
        time.sleep(0.005)
    assert statuses(processes) == [0] * ranks


def sources(run_dir):
    return [each["source"] for each in read_events(run_dir) if each["event"] == "restore"]


@pytest.mark.parametrize(
    ("layout", "ranks", "options", "source"),
    [
        ("ddp", 3, {"backend": "gloo"}, "peers"),
        ("hsdp", 4, {"axes": {"data": 0, "inner": 2}}, "peers"),
        ("tensor", 4, {"axes": {"data": 0, "inner": 2}}, "snapshot"),
    ],
)
def test_a_layout_survives_a_kill_and_resumes_under_another(
    tmp_path, layout, ranks, options, source
):
    """Gloo stands in for NCCL, as one of PyTorch's own backends."""
    run_dir, fault = tmp_path / "run", dies_once(tmp_path, 5, rank=1)
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    arguments = (train, layout, 10, fault)
    keep_alive(
        lambda rank: start_rank(run_dir, rank, ranks, *arguments, variables=variables, **options),
        ranks,
    )
    assert sources(run_dir) == ["initial values", source]
    run_ranks(run_dir, 3, train, "fsdp", 12)
    assert sources(run_dir)[-1] == "checkpoint"


def test_a_newcomer_at_rank_0_does_not_overwrite_the_models_that_survivors_have_kept(tmp_path):
    run_dir, arguments = tmp_path / "run", (train, "ddp", 10, dies_once(tmp_path, 5), make_model())
    keep_alive(lambda rank: start_rank(run_dir, rank, 2, *arguments), 2)
    assert sources(run_dir) == ["initial values", "peers"]


def test_a_warm_up_makes_a_sharded_step_without_peers_and_leaves_no_trace(tmp_path):
    def warm_up():
        model, place = distribute(make_model(), "fsdp")
        loss_of(model, 0, *place).backward()
        torch.optim.Adam(model.parameters()).step()
        (tmp_path / "place").write_text(str(place))

    run_ranks(tmp_path / "run", 2, train, "fsdp", 3, warm_up=warm_up)
    assert (tmp_path / "place").read_text() == "(0, 2)"


def test_a_mesh_that_the_job_does_not_know_is_refused(tmp_path):
    assert "give Job the same axes" in refusal_of(tmp_path, 4, lambda gen: train(gen, "hsdp", 1))


class Counter:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_state_that_differs_by_rank_must_say_so_and_then_survives_a_kill(tmp_path):
    def body(gen, mark=lambda loader: loader):
        torch.manual_seed(gen.rank)
        loader = Counter(100 * gen.rank)
        gen.restore(loader=mark(loader))
        for _ in gen.steps(10):
            loader.value += 1
            with (tmp_path / f"draws-{gen.rank}").open("a") as draws:
                print(gen.step, torch.rand(()).item(), file=draws)
            dies_once(tmp_path, 5)(gen)
            gen.commit()
        assert loader.value == 100 * gen.rank + 10

    assert "stint.PerRank" in refusal_of(tmp_path / "unmarked", 2, body)
    keep_alive(lambda rank: start_rank(tmp_path / "run", rank, 2, body, stint.PerRank), 2)
    last = [
        dict(map(str.split, each.read_text().splitlines())) for each in tmp_path.glob("draws-*")
    ]
    assert len({number for each in last for number in each.values()}) == 20


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.by_hand)])
def test_a_hundred_recoveries_leak_no_memory_threads_or_descriptors(tmp_path, layout):
    """Rank 1 is killed in the third step of each generation. Rank 0 survives, and takes stock."""
    recoveries, stock, made = 100, tmp_path / "stock", {}

    def in_step(gen):
        made[gen.number] = made.get(gen.number, 0) + 1
        if gen.rank == 0 and made[gen.number] == 2:
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            counts = [len(os.listdir(f"/proc/self/{each}")) for each in ("task", "fd")]
            with stock.open("a") as file:
                print(json.dumps([os.getpid(), pages, len(gc.get_objects()), *counts]), file=file)
        if gen.rank == 1 and made[gen.number] == 3 and gen.number <= recoveries:
            os.kill(os.getpid(), signal.SIGKILL)

    arguments = (train, layout, 2 * recoveries + 10, in_step)
    keep_alive(lambda rank: start_rank(tmp_path / "run", rank, 2, *arguments), 2)
    rows = [json.loads(line) for line in stock.read_text().splitlines()]
    assert len(rows) > recoveries
    early, late = (
        [statistics.median(c) for c in zip(*part, strict=True)]
        for part in (rows[10:30], rows[-20:])
    )
    pid, pages, objects, threads, descriptors = (b - a for a, b in zip(early, late, strict=True))
    print(
        f"{layout}: {pages} pages, {objects} objects, {threads} threads, {descriptors} descriptors"
    )
    assert pid == 0
    assert pages * os.sysconf("SC_PAGE_SIZE") < 8 << 20
    assert objects < 70  # Fewer than one for each recovery between.
    assert max(threads, descriptors) <= 2
