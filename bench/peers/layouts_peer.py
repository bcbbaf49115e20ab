"""Seconds for a step of gpt_peer.py's model under FSDP2, in a pipeline, or with experts.

`--batch` is that of all ranks together. It prints the best of the settings that it tries.
"""

import json
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from gpt_peer import Gpt
from peer_common import arguments, median_seconds, run_ranks

Step = Callable[[], object]


def random_text(shape: Namespace, sequences: int) -> Tensor:
    return torch.randint(shape.vocabulary, (sequences, shape.context + 1))


def step_of(parameters: list[nn.Parameter], find_gradients: Step) -> Step:
    optimizer = torch.optim.AdamW(parameters, lr=3e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        find_gradients()
        optimizer.step()

    return step


def plain(shape: Namespace, model: nn.Module, others: tuple[nn.Parameter, ...] = ()) -> Step:
    sequences = shape.batch // shape.ranks
    return step_of(
        [*model.parameters(), *others], lambda: model(random_text(shape, sequences)).backward()
    )


def fsdp(shape: Namespace) -> Step:
    model, mesh = Gpt(shape), init_device_mesh("cpu", (shape.ranks,))
    for block in list(model.body)[:-1]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return plain(shape, model)


class Stage(nn.Module):
    """One of two. Both hold the tied embedding."""

    def __init__(self, shape: Namespace, is_first: bool) -> None:
        super().__init__()
        whole, middle = Gpt(shape), shape.layers // 2
        self.tokens, self.positions = whole.tokens, whole.positions if is_first else None
        self.body = whole.body[:middle] if is_first else whole.body[middle:]

    def forward(self, x: Tensor) -> Any:
        if self.positions is None:
            return F.linear(self.body(x), self.tokens)
        return self.body(F.embedding(x, self.tokens) + self.positions)


def pipeline(shape: Namespace, micro_batches: int) -> Step:
    rank = dist.get_rank()
    stage = Stage(shape, rank == 0)
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, 2, torch.device("cpu")),
        micro_batches,
        loss_fn=lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
    )

    def find_gradients() -> None:
        text = random_text(shape, shape.batch)
        inputs, target = ([text[:, :-1]], None) if rank == 0 else ([], text[:, 1:])
        schedule.step(*inputs, target=target, return_outputs=False)
        assert stage.tokens.grad is not None
        dist.all_reduce(stage.tokens.grad)

    return step_of(list(stage.parameters()), find_gradients)


class Mixture(nn.Module):
    """Two choices for each token. The experts are no submodules, so that DDP leaves them alone."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, experts, bias=False)
        self.experts = [
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
            for _ in range(experts // dist.get_world_size())
        ]

    def forward(self, given: Tensor) -> Tensor:
        ranks, local, world = dist.get_world_size(), len(self.experts), dist.group.WORLD
        assert world is not None
        x = self.norm(given).flatten(0, 1)
        gates, choices = self.router(x).softmax(1).topk(2)
        order = choices.flatten().argsort()
        sent = choices.flatten().bincount(minlength=ranks * local)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        to, back = (each.view(ranks, -1).sum(1).tolist() for each in (sent, received))

        arrived = all_to_all_single_autograd(x.index_select(0, order // 2), back, to, world)
        pieces = arrived.split(received.tolist())
        results = torch.cat([self.experts[i % local](rows) for i, rows in enumerate(pieces)])
        returned = all_to_all_single_autograd(results, to, back, world)
        weighted = returned * gates.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, weighted).view_as(given)


def experts(shape: Namespace) -> Step:
    model: Any = Gpt(shape)
    own: list[nn.Parameter] = []
    for block in list(model.body)[:-1]:
        block.mlp = Mixture(shape.width, shape.experts)
        own += (each for expert in block.mlp.experts for each in expert.parameters())
    return plain(shape, nn.parallel.DistributedDataParallel(model), tuple(own))


def measure(given: Namespace) -> float:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo is faster with it.
    steps: dict[str, Callable[[], list[Step]]] = {
        "alone": lambda: [plain(given, Gpt(given))],
        "fsdp": lambda: [fsdp(given)],
        "pipeline": lambda: [pipeline(given, count) for count in (4, 8)],
        "experts": lambda: [experts(given)],
    }
    return min(median_seconds(each, given.rounds) for each in steps[given.layout]())


if __name__ == "__main__":
    flags = arguments(
        __doc__,
        layout="fsdp",
        ranks=2,
        layers=4,
        heads=4,
        width=128,
        context=64,
        vocabulary=256,
        batch=32,
        experts=8,
    )
    print(json.dumps(run_ranks(flags.scratch, flags.ranks, measure, flags)))
