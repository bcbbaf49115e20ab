"""A small language model over a file's bytes, and its data. plain.py and elastic.py share it."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

BATCH, CONTEXT, WIDTH, LAYERS = 12, 32, 64, 2


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a language model on a file's bytes.")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--fsdp", action="store_true", help="shard the model, in place of DDP")
    given = parser.parse_args()
    if not given.data.is_file() or given.data.stat().st_size < 10 * (CONTEXT + 1):
        parser.error(f"--data must be a file of at least {10 * (CONTEXT + 1)} bytes")
    return given


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


class Text:
    """The first nine tenths are for training. A batch depends on the step alone."""

    def __init__(self, path: Path) -> None:
        tokens = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        edge = len(tokens) * 9 // 10
        self.training = tokens[:edge].unfold(0, CONTEXT + 1, 1)
        self.validation = tokens[edge:].unfold(0, CONTEXT + 1, CONTEXT)[:64]

    def share_of_batch(self, step: int) -> Tensor:
        chance = torch.Generator().manual_seed(step)
        starts = torch.randint(len(self.training), (BATCH,), generator=chance)
        return self.training[starts.tensor_split(dist.get_world_size())[dist.get_rank()]]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, windows: Tensor) -> Tensor:
        """The sum of the windows' mean losses."""
        windows = windows.to(device(), torch.long)
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        hidden = self.tokens(windows[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        scores = self.head(self.norm(hidden)).flatten(0, 1)
        return (
            nn.functional.cross_entropy(scores, windows[:, 1:].flatten(), reduction="sum") / CONTEXT
        )


def distributed_model(is_sharded: bool) -> nn.Module:
    if device().type == "cuda":
        torch.cuda.set_device(device())
    torch.manual_seed(0)
    model = Model().to(device())
    if not is_sharded:
        return DistributedDataParallel(model)
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    for each in (*model.blocks, model):
        fully_shard(each, mesh=mesh)
    return model
