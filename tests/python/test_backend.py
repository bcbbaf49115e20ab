"""torch.distributed's calls on the host backend."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from jobs import refusal_of, run_ranks


def same(found, expected):
    assert torch.as_tensor(found).tolist() == expected, (found, expected)


def reductions(rank):
    for op, expected in (("SUM", 3), ("AVG", 1), ("MIN", 0), ("MAX", 2)):
        dist.all_reduce(value := torch.tensor(float(rank)), getattr(dist.ReduceOp, op))
        same(value, expected)
    dist.all_reduce(flags := torch.tensor([rank == 1, False]))
    same(flags, [True, False])
    matrix = torch.ones(2, 2, dtype=torch.bfloat16)
    dist.all_reduce(matrix[:, 0], async_op=True).wait()
    same(matrix, [[3, 1], [3, 1]])
    dist.reduce(value := torch.tensor(1), dst=2)
    same(value, 3 if rank == 2 else 1)
    dist.reduce_scatter_tensor(own := torch.zeros(2), torch.arange(6.0))
    same(own, [6 * rank, 6 * rank + 3])
    dist.reduce_scatter(own := torch.zeros(rank), [torch.ones(each) for each in range(3)])
    same(own, [3] * rank)
    same(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 0, [3])


def transfers(rank):
    dist.broadcast(value := torch.tensor([rank]), src=1)
    same(value, [1])
    dist.broadcast(value := torch.tensor([rank]), src=2, async_op=True)
    dist.all_reduce(value)
    same(value, [6])
    dist.all_gather(parts := [torch.zeros(each) for each in range(3)], torch.ones(rank) * rank)
    same(torch.cat(parts), [1, 2, 2])
    dist.all_gather_into_tensor(whole := torch.zeros(3), torch.ones(1) * rank)
    same(whole, [0, 1, 2])
    dist.all_gather_object(names := [None] * 3, "x" * rank)
    assert names == ["", "x", "xx"]
    parts = [torch.tensor(-1) for _ in range(3)] if rank == 0 else None
    dist.gather(torch.tensor(rank + 5), parts)
    dist.scatter(value := torch.tensor(0), parts)
    same(value, rank + 5)
    dist.all_to_all_single(
        got := torch.zeros(3, 2), torch.ones(3 * rank, 2) * rank, [0, 1, 2], [rank] * 3
    )
    same(got[:, 1], [1, 2, 2])
    dist.all_to_all(parts := list(torch.zeros(3, 1)), list(torch.ones(3, 1) * rank))
    same(torch.cat(parts), [0, 1, 2])


def ring(rank):
    """Every rank sends first, and more than any buffer takes."""
    sent, got = torch.full((1 << 21,), rank), torch.zeros(1 << 21, dtype=torch.long)
    for work in [dist.isend(sent, (rank + 1) % 3), dist.irecv(got, (rank - 1) % 3)]:
        work.wait()
    same(got[-1], (rank - 1) % 3)
    batch = [
        dist.P2POp(dist.isend, sent, (rank - 1) % 3),
        dist.P2POp(dist.irecv, got, (rank + 1) % 3),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(got[-1], (rank + 1) % 3)


def subgroups(rank):
    for members in ([0, 2], [1], [1, 2], [0, 1, 2]):
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(value := torch.tensor(rank), group=group)
            same(value, sum(members))
    dist.barrier()


def test_every_call_gives_the_right_values(tmp_path):
    def body(gen):
        gen.restore()
        for check in (reductions, transfers, ring, subgroups):
            check(gen.rank)
            gen.commit()

    run_ranks(tmp_path, 3, body)


def test_a_group_that_could_not_be_aborted_is_refused(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    words = refusal_of(tmp_path, 2, lambda _: dist.new_group(backend="gloo"), variables=variables)
    assert "leave `backend=` out" in words


def test_an_update_must_say_that_it_communicates(tmp_path):
    def body(gen, communicates=False):
        gen.restore(total=(total := torch.ones(1)))
        for _ in gen.steps(3):
            gen.commit(lambda: dist.all_reduce(total), communicates=communicates)
        same(total, [8])

    assert "the update calls all_reduce" in refusal_of(tmp_path / "plain", 2, body)
    run_ranks(tmp_path / "declared", 2, body, True)
