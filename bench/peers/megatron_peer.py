"""Megatron's blended GPT data set on the files of bench/loader.py. It prints a JSON object."""

import argparse
import json
import tempfile
import time
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

# Megatron's layers, which its data sets import but never call, use what PyTorch has removed.
vars(torch.jit).setdefault("script", lambda function: function)
builders = import_module("megatron.core.datasets.blended_megatron_dataset_builder")
gpt = import_module("megatron.core.datasets.gpt_dataset")

CONTEXT, BATCH = 4096, 32
SAMPLES = 100_000  # About one pass over the files.


def start(given: argparse.Namespace, cache: str) -> tuple[Any, float]:
    """The data set, and the seconds up to its first batch."""
    begun = time.monotonic()
    prefixes = [f"{given.folder}/{source}" for source in range(given.sources)]
    settings = gpt.GPTDatasetConfig(
        random_seed=1,
        sequence_length=CONTEXT,
        blend=(prefixes, [1.0 + source for source in range(given.sources)]),
        split="100,0,0",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(vocab_size=128_000, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    builder = builders.BlendedMegatronDatasetBuilder(
        gpt.GPTDataset, [SAMPLES, 0, 0], lambda: True, settings
    )
    data = builder.build()[0]
    next(iter(torch.utils.data.DataLoader(data, BATCH)))
    return data, time.monotonic() - begun


def tokens_per_second(data: Any, batches: int, workers: int) -> float:
    drawn = iter(torch.utils.data.DataLoader(data, BATCH, num_workers=workers))
    next(drawn)
    begun = time.monotonic()
    for _ in range(batches):
        next(drawn)
    return float(batches * BATCH * CONTEXT / (time.monotonic() - begun))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--folder")
    for name in ("rounds", "sources", "batches"):
        parser.add_argument(f"--{name}", type=int)
    given = parser.parse_args()
    torch.set_num_threads(1)
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    figures: dict[str, list[float]] = {"first_start": [], "cached_start": [], "rate": []}
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory(dir=given.scratch) as cache:
            figures["first_start"].append(start(given, cache)[1])
            data, seconds = start(given, cache)
            figures["cached_start"].append(seconds)
            rates = [tokens_per_second(data, given.batches, workers) for workers in (0, 2)]
            figures["rate"].append(max(rates))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
