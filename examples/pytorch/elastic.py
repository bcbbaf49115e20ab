"""Trains a language model with DDP or FSDP2."""

import argparse

import torch
import torch.distributed as dist
from char_model import BATCH, Text, arguments, distributed_model

import stint


def train(gen: stint.Generation, args: argparse.Namespace) -> None:
    text = Text(args.data)
    model = distributed_model(args.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    gen.restore(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in gen.steps(args.steps):
        # The gradients are averaged over the ranks, whose shares may differ in size.
        loss = model(text.share_of_batch(step)) * dist.get_world_size() / BATCH
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        gen.commit(optimizer.step, scheduler.step, loss=loss)

    with torch.no_grad():
        loss = model(text.validation) / len(text.validation)
    if dist.get_rank() == 0:
        print(f"validation loss {loss:.6f}")


if __name__ == "__main__":
    stint.Job().run(train, arguments())
