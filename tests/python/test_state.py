"""A loop on one rank ends with the plain loop's bits, or is refused by name."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import stint
from jobs import Once
from stint_job import BIN, read_events

STEPS = 8


def run(tmp_path, body, *args, **options):
    return stint.Job(run_dir=tmp_path, **options).run(body, *args)


def make(optimizer=optim.AdamW, bias=True):
    torch.manual_seed(0)
    layers = (
        nn.Linear(4, 6, bias),
        nn.BatchNorm1d(6, affine=bias),
        nn.Dropout(),
        nn.Linear(6, 1, bias),
    )
    model = nn.Sequential(*layers)
    made = optimizer(model.parameters(), lr=0.01)
    return model, made, optim.lr_scheduler.StepLR(made, 3, 0.5)


def backward(model):
    """It leaves the gradients to be cleared after the update, so stale ones would show."""
    loss = model(torch.randn(5, 4)).square().mean()
    loss.backward()
    return loss


def plain(parts):
    model, optimizer, scheduler = parts
    for _ in range(STEPS):
        backward(model)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model.state_dict()


def elastic(gen, parts, steps=STEPS, fault=lambda step: None):
    model, optimizer, scheduler = parts() if callable(parts) else parts
    gen.restore(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in gen.steps(steps):
        loss = backward(model)
        fault(step)
        gen.commit(optimizer.step, scheduler.step, optimizer.zero_grad, loss=loss)
    return model.state_dict()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


OPTIMIZERS = {
    name: getattr(optim, name)
    for name in (
        *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD"),
        *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop"),
    )
} | {
    "momentum": lambda *given, lr: optim.SGD(*given, lr, momentum=0.9, weight_decay=0.1),
    "fused": lambda *given, lr: optim.AdamW(*given, lr, amsgrad=True, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_keeps_its_bits_through_faults_and_a_resume(tmp_path, name):
    def parts():
        return make(OPTIMIZERS[name], bias=name != "Muon")

    run(tmp_path, elastic, parts, 5, Once(0, 2))
    assert_same(run(tmp_path, elastic, parts, STEPS, Once(7)), plain(parts()))
    sources = [each["source"] for each in read_events(tmp_path) if each["event"] == "restore"]
    assert sources == ["initial values", *["own memory"] * 2, "checkpoint", "own memory"]


def test_a_model_that_outlives_the_body_is_safe_from_what_comes_before_restore(tmp_path):
    expected, parts, addresses = plain(make()), make(), set()

    def body(gen, fault):
        if gen.number > 1:
            nn.init.zeros_(parts[0][0].weight)
        found = elastic(gen, parts, STEPS, fault)
        addresses.add(parts[0][0].weight.data_ptr())
        return found

    addresses.add(parts[0][0].weight.data_ptr())
    assert_same(run(tmp_path, body, Once(3, 5)), expected)
    assert len(addresses) == 1


def test_dicts_generators_and_tensors_that_are_replaced_come_back(tmp_path):
    def body(gen, steps, fault):
        random.seed(1), np.random.seed(2)
        chance, order = torch.Generator().manual_seed(3), stint.Sampler(10, seed=4)
        weight = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
        book = {"average": torch.zeros(()), "draws": []}
        gen.restore(weight=weight, book=book, chance=chance, sampler=order)

        def update():
            weight.data = weight + torch.rand(weight.shape, generator=chance)
            book["average"] = 0.5 * book["average"] + weight.mean()

        for step in gen.steps(steps):
            book["draws"].append((random.random(), np.random.rand(), order.next(3)))
            fault(step)
            gen.commit(update)
        return weight, book["average"], book["draws"]

    run(tmp_path / "faulty", body, 4, Once(2))
    found, expected = (
        run(tmp_path / "faulty", body, 6, Once(5)),
        run(tmp_path / "calm", body, 6, Once()),
    )
    assert_same(found, expected)
    assert len(found[2]) == 6


def test_objects_in_a_dict_are_restored_in_place(tmp_path):
    def body(gen, steps):
        model, optimizer, scheduler = make()
        chance, history = np.random.default_rng(0), []
        parts = {"model": model, "more": {"optimizer": optimizer, "schedulers": [scheduler]}}
        gen.restore(state=parts | {"chance": chance, "history": history})
        for _ in gen.steps(steps):
            history.append(chance.random())
            gen.commit(optimizer.step, scheduler.step, optimizer.zero_grad, loss=backward(model))
        return model.state_dict(), history

    run(tmp_path, body, 4)
    expected = np.random.default_rng(0).random(STEPS).tolist()
    assert_same(run(tmp_path, body, STEPS), (plain(make()), expected))


def test_a_fault_amid_an_evaluation_leaves_a_kept_model_in_training_mode(tmp_path):
    expected, parts, fault = plain(make()), make(), Once(3)

    def evaluate(step):
        parts[0].eval()
        fault(step)
        parts[0].train()

    assert_same(run(tmp_path, elastic, parts, STEPS, evaluate), expected)


def test_a_scaler_forgets_the_steps_that_were_not_applied(tmp_path):
    scaler, (model, optimizer, scheduler) = torch.amp.GradScaler("cpu"), make()

    def body(gen, fault):
        gen.restore(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
        for step in gen.steps(6):
            scaler.scale(model(torch.randn(5, 4)).mean()).backward()
            scaler.unscale_(optimizer)
            fault(step)
            updates = (lambda: scaler.step(optimizer), scaler.update, optimizer.zero_grad)
            gen.commit(*updates, skip=torch.tensor(step == 4))
        return optimizer.state[model[0].weight]["step"]

    assert run(tmp_path, body, Once(2)) == 5


def test_a_data_loader_goes_on_with_its_batch_and_its_workers_outlive_a_notice(tmp_path):
    seen = {}

    def body(gen, fault):
        gen.restore()
        batches = iter(DataLoader(range(12), batch_sampler=gen.batches(12, 2), num_workers=1))
        for step in gen.steps(6):
            seen[step] = next(batches).tolist()
            subprocess.run(["sh", "-c", f"kill {batches._workers[0].pid}"], check=True)
            fault(step)
            gen.commit()

    run(tmp_path, body, Once(3))
    assert sorted(index for each in seen.values() for index in each) == list(range(12))


def test_a_scheduler_that_steps_after_an_epochs_last_commit_keeps_that_step(tmp_path):
    def body(gen, fault):
        model, optimizer, _ = make()
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        gen.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in gen.steps(STEPS):
            fault(step)
            gen.commit(optimizer.step, loss=backward(model))
            if step % 4 == 3:
                scheduler.step()
        return optimizer.param_groups[0]["lr"]

    assert run(tmp_path, body, Once(4)) == 0.01 / 4


def test_a_loss_that_is_not_finite_is_skipped_with_its_gradients(tmp_path):
    def body(gen):
        model, optimizer, scheduler = make()
        gen.restore(model=model, optimizer=optimizer, scheduler=scheduler)
        applied = []
        for step in gen.steps(4):
            loss = model(torch.randn(5, 4)).mean() * (torch.nan if step == 1 else 1)
            loss.backward()
            applied.append(gen.commit(optimizer.step, optimizer.zero_grad, loss=loss))
        return applied, model[0].weight.isfinite().all()

    assert run(tmp_path, body) == ([True, False, True, True], True)


def slip(gen, kind):
    model, optimizer, scheduler = make()
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state["scaler"], batches = torch.amp.GradScaler("cpu"), iter(DataLoader(range(100)))
    state.pop(kind.removeprefix("no "), None)
    state |= {"number": {"count": 1}, "lambda": {"book": {"f": lambda: 0}}}.get(kind, {})
    if kind == "large":
        state["book"] = {"text": "x" * 100_000}
    if kind == "dampening":
        state["optimizer"] = optim.SGD(model.parameters(), 0.1, 0.9, dampening=0.5)
    gen.restore(**state)
    for _ in gen.steps(STEPS):
        backward(model)
        if kind == "loader":
            next(batches)
        if kind == "step":
            optimizer.step()
        if kind == "decay":
            model[0].weight.detach().mul_(0.9)
        if kind != "uncommitted":
            gen.commit(optimizer.step() if kind == "called" else optimizer.step)
        if kind == "late":
            scheduler.step()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("no optimizer", "AdamW trains the model"),
        ("no scheduler", "has a scheduler"),
        ("no model", "no module given"),
        ("number", "'count' is of the type int"),
        ("lambda", "'book' cannot be pickled"),
        ("large", "the limit is 65536"),
        ("dampening", "sets its state from the data"),
        ("loader", "start again from its first batch"),
        ("step", "steps outside `commit`"),
        ("called", "steps outside `commit`"),
        ("decay", "0.weight.* changed outside `commit`"),
        ("uncommitted", "without `commit`"),
        ("late", "'scheduler' has changed between a commit"),
    ],
)
def test_a_slip_is_refused_by_name(tmp_path, kind, words):
    with pytest.raises(stint.ConfigError, match=words):
        run(tmp_path, slip, kind)


def test_a_resume_with_another_fingerprint_is_refused(tmp_path):
    run(tmp_path, elastic, make, 2, fingerprint={"seed": 1})
    with pytest.raises(ValueError, match="seed"):
        run(tmp_path, elastic, make, fingerprint={"seed": 2})


def divide_by_zero():
    return 1 / 0


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("event", "error", "saved"),
    [(divide_by_zero, ZeroDivisionError, 3), (interrupt, KeyboardInterrupt, 4)],
)
def test_an_exception_or_ctrl_c_is_pythons_own_and_loses_no_step(
    tmp_path, monkeypatch, event, error, saved
):
    monkeypatch.setenv("STINT_HEARTBEAT_TIMEOUT", "0.2")  # The next job waits out three of them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(error):
        run(tmp_path, elastic, make, STEPS, lambda step: step == 3 and event())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    made = []
    assert_same(run(tmp_path, elastic, make, STEPS, made.append), plain(make()))
    assert made[0] == saved


def test_an_exception_in_the_update_is_the_programs(tmp_path):
    def body(gen):
        gen.restore()
        gen.commit(divide_by_zero)

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, body)


def test_an_exit_with_status_0_finishes_the_job(tmp_path):
    with pytest.raises(SystemExit):
        run(tmp_path, lambda gen: (elastic(gen, make), sys.exit(0)))
    assert [each["step"] for each in read_events(tmp_path) if each["event"] == "finish"] == [STEPS]


def test_other_threads_run_while_the_job_waits(tmp_path, monkeypatch):
    """The second rank never comes. The thread sees that the job waits for it, and ends the wait."""
    monkeypatch.setenv("STINT_RANKS", "2")
    monkeypatch.setenv("STINT_HEARTBEAT_TIMEOUT", "0.2")
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt_the_wait():
        while not any(each["event"] == "waiting" for each in read_events(tmp_path)):
            time.sleep(0.01)
        interrupt()

    threading.Thread(target=interrupt_the_wait, daemon=True).start()
    with pytest.raises(stint.Interrupted):
        run(tmp_path, elastic, make)


def test_a_checkpoint_passes_to_cpp_and_back(tmp_path):
    """examples/minimal makes 2,000 steps of the same fit."""

    def fit(gen, steps):
        weights, sampler = torch.zeros(2), stint.Sampler(1000, seed=1)
        gen.restore(weights=weights, sampler=sampler)
        restored = gen.step, sampler.cursor, weights.tolist()
        for _ in gen.steps(steps):
            x = torch.tensor(sampler.next(64)) / 1000
            error = weights[0] * x + weights[1] - (3 * x + 1)
            gradient = torch.stack([(error * x).mean(), error.mean()])
            gen.commit(lambda gradient=gradient: weights.sub_(0.5 * gradient))
        return restored

    run(tmp_path, fit, 10)
    subprocess.run(
        [BIN / "stint", "run", "-n", "2", "--run-dir", tmp_path, "--", BIN / "minimal"], check=True
    )
    restores = [(e["source"], e["step"]) for e in read_events(tmp_path) if e["event"] == "restore"]
    assert restores[1] == ("checkpoint", 10)
    assert run(tmp_path, fit, 2001) == (2000, 2000 * 64, pytest.approx([3, 1], abs=1e-3))
