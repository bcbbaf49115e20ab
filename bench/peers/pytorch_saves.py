"""Saves or loads one FSDP2 model with AdamW, through stint or PyTorch's distributed checkpoint.

Rank 0 prints the times as JSON: by how much each save has held the loop up, or the load.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from checkpoint_peer import options_for
from peer_common import slowest

WIDTH, LAYERS = 1024, 48  # 576 MiB with the moments.
STEP_S, EVERY, SAVES = 0.5, 6, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("system", choices=["stint", "dcp"])
parser.add_argument("action", choices=["save", "load"])
parser.add_argument("folder", type=Path)
given = parser.parse_args()


def build() -> tuple[nn.Module, torch.optim.AdamW]:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device="meta") for _ in range(LAYERS)))
    for each in (*model, model):
        fully_shard(each)
    model.to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(nn.init.constant_(parameter, given.action == "save"))
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
    return model, optimizer


def report(samples: list[float]) -> None:
    samples = [slowest(each) for each in samples]
    if dist.get_rank() == 0:
        print(json.dumps(samples), flush=True)


def time_saves(steps: Iterable[int], end_step: Callable[[int], object]) -> None:
    """A save's stall is what it adds to its own step and the next. The first is left out."""
    lengths = []
    for step in steps:
        begun = time.perf_counter()
        time.sleep(STEP_S)
        end_step(step + 1)
        lengths.append(time.perf_counter() - begun)
    usual = median(lengths[EVERY - 2 :: EVERY])
    saves = range(2 * EVERY - 1, len(lengths) - 1, EVERY)
    report([lengths[at] + lengths[at + 1] - 2 * usual for at in saves])


def time_load(model: nn.Module, load: Callable[[], object]) -> None:
    begun = time.perf_counter()
    load()
    seconds = time.perf_counter() - begun
    if not all((each.to_local() > 0.9).all() for each in model.parameters()):  # type: ignore[attr-defined]
        raise RuntimeError("the weights have not been loaded")
    report([seconds])


def under_stint(gen: Any) -> None:
    model, optimizer = build()
    if given.action == "load":
        return time_load(model, lambda: gen.restore(model=model, optimizer=optimizer))
    gen.restore(model=model, optimizer=optimizer)
    time_saves(gen.steps((SAVES + 1) * EVERY + 1), lambda _: gen.commit())


def under_dcp() -> None:
    model, optimizer = build()
    options = options_for("cached_thread", on_gpu=False)
    options["process_group"] = dist.new_group()
    saving: list[Any] = []

    def whole() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def end_step(step: int) -> None:
        if step % EVERY == 0:
            await_save()
            place = given.folder / str(step)
            saving.append(dcp.async_save(whole(), checkpoint_id=place, **options))
        dist.barrier()

    def await_save() -> None:
        while saving:
            saving.pop().result()

    def load() -> None:
        dcp.load(state := whole(), checkpoint_id=given.folder / str(EVERY))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    if given.action == "load":
        return time_load(model, load)
    time_saves(range((SAVES + 1) * EVERY + 1), end_step)
    await_save()


torch.set_num_threads(1)
if given.system == "stint":
    import stint

    stint.Job().run(under_stint)
else:
    dist.init_process_group("gloo")
    under_dcp()
    dist.destroy_process_group()
