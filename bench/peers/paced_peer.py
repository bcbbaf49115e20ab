"""paced_job's steps under torchrun.

    paced_peer.py FOLDER STEP_S MIB DEVICE

Each worker appends a line to FOLDER/steps for each step. Rank 0 also saves the state every 20
steps, without waiting for the disk.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

folder, step_s, mib = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
if sys.argv[4] == "cuda":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo is at its best with it.
torch.set_num_threads(1)
state = torch.zeros(mib << 17, dtype=torch.int64, device=device)
log = (folder / "steps").open("a", buffering=1)

dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=20))
place = {"rank": dist.get_rank(), "pid": os.getpid()}
place["epoch"] = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
checkpoint, step = folder / "checkpoint.pt", 0
if checkpoint.exists():
    step, saved = torch.load(checkpoint, map_location="cpu", mmap=True)
    state.copy_(saved)
while True:
    time.sleep(step_s)
    ranks = torch.ones(1, device=device)
    dist.all_reduce(ranks)
    state.add_(1)
    step += 1
    line = {"ranks": int(ranks), "time": time.time(), "step": step}  # The sum waits for the GPU.
    log.write(json.dumps(line | place) + "\n")
    if step % 20 == 0 and dist.get_rank() == 0:
        torch.save((step, state), folder / "checkpoint.tmp")
        (folder / "checkpoint.tmp").replace(checkpoint)
