"""paced_job's steps under torchrun or torchft.

    paced_peer.py SYSTEM FOLDER RANKS STEP_S MIB DEVICE [RANK]

Each worker appends a line to FOLDER/steps for each step. Under torchrun, rank 0 also saves the
state every 20 steps, without waiting for the disk. Only torchrun takes "cuda" as the device.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

system, folder = sys.argv[1], Path(sys.argv[2])
wanted, step_s, mib = int(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5])
# torchft often waits this long after a kill. torchrun needs more to start on few cores.
TIMEOUT = timedelta(seconds=2 if system == "torchft" else 20)

if sys.argv[6] == "cuda":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Gloo is at its best with it.
torch.set_num_threads(1)
state = torch.zeros(mib << 17, dtype=torch.int64, device=device)
log = (folder / "steps").open("a", buffering=1)


def note(rank: int, step: int, ranks: int, epoch: int) -> None:
    line = {"time": time.time(), "step": step, "ranks": ranks, "epoch": epoch}
    log.write(json.dumps(line | {"rank": rank, "pid": os.getpid()}) + "\n")


def under_torchrun() -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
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
        # Reading the sum waits for the GPU.
        note(dist.get_rank(), step, int(ranks), int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        if step % 20 == 0 and dist.get_rank() == 0:
            torch.save((step, state), folder / "checkpoint.tmp")
            (folder / "checkpoint.tmp").replace(checkpoint)


def under_torchft(rank: int) -> None:
    import torchft

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=lambda saved: state.copy_(saved["state"]),
        state_dict=lambda: {"state": state},
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(rank),
        hostname="127.0.0.1",
    )
    ranks = wanted
    while True:
        manager.start_quorum()  # It overlaps the step, which goes by the last one's size.
        time.sleep(step_s * wanted / ranks)
        manager.allreduce(torch.ones(1)).wait()
        if manager.should_commit():
            state.add_(1)
            ranks = max(manager.num_participants(), 1)
            note(rank, manager.current_step(), ranks, ranks)


if system == "torchrun":
    under_torchrun()
else:
    under_torchft(int(sys.argv[7]))
