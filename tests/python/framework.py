"""A trainer as frameworks write them: it makes its own process group, and its loop cannot unwind.

It has three lines of stint's. Its sixth batch gives gradients that are not finite.
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import stint

gen = stint.Job(restart_processes=True).join()
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
progress = {"steps": 0, "losses": 0.0}
gen.restore(model=model, optimizer=optimizer, progress=progress)
while progress["steps"] < int(sys.argv[1]):
    loss = model(torch.randn(2, 4) + dist.get_rank()).square().mean()
    (loss * (torch.nan if progress["steps"] == 5 else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    progress["steps"] += 1
    progress["losses"] += loss.item()
    gen.end_step(loss)
if dist.get_rank() == 0:
    print("sum of losses", progress["losses"], flush=True)
gen.finish()
