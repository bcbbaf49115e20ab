"""Runs the parts in their order and within the kit's time, each under a process of its own."""

import multiprocessing
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait

from kit.parts import Part
from kit.processes import become_supervisor, kill_descendants
from kit.supervisor import KILL_SECONDS, Result, supervise
from kit.verdicts import Verdict

LEAST_SECONDS = 5  # With less left, a part that is allowed more is not started.


class RunningPart:
    def __init__(self, part: Part, timeout: float) -> None:
        self.part = part
        self._receiver, sender = multiprocessing.Pipe(duplex=False)
        self._supervisor = multiprocessing.get_context("fork").Process(
            target=self._supervise, args=(timeout, sender)
        )
        self._supervisor.start()
        sender.close()

    def _supervise(self, timeout: float, sender: Connection) -> None:
        become_supervisor()
        try:
            sender.send(supervise(self.part, timeout))
        except OSError as problem:
            sender.send(Result(self.part.name, Verdict("fail", f"it could not run: {problem}")))
        except SystemExit:  # The signal may have come in the middle of the part's own clean-up.
            kill_descendants(KILL_SECONDS)

    def result(self) -> Result:
        try:
            result: Result = self._receiver.recv()
        except EOFError:
            result = Result(self.part.name, Verdict("fail", "its supervisor died"))
        self._supervisor.join()
        return result

    def stop(self) -> None:
        self._supervisor.terminate()
        self._supervisor.join()

    @staticmethod
    def first_to_end(running: Sequence["RunningPart"]) -> "RunningPart":
        ready = wait([each._receiver for each in running])
        return next(each for each in running if each._receiver in ready)


def run_parts(parts: Sequence[Part], seconds: float, at_once: int) -> Generator[Result, None, None]:
    """Gives each result as it comes. After `seconds`, the parts that still run are stopped."""
    deadline = time.monotonic() + seconds
    waiting = deque(parts)
    running: list[RunningPart] = []

    def has_room_for(part: Part) -> bool:
        together = [part, *(each.part for each in running)]
        return not running or (len(running) < at_once and all(p.shares_host for p in together))

    try:
        while waiting or running:
            if not waiting or not has_room_for(waiting[0]):
                ended = RunningPart.first_to_end(running)
                running.remove(ended)
                yield ended.result()
                continue
            part = waiting.popleft()
            left = deadline - time.monotonic()
            if left < min(part.seconds, LEAST_SECONDS):
                yield Result(part.name, Verdict("skipped", "the kit's time ran out before it"))
            else:
                running.append(RunningPart(part, min(part.seconds, left)))
    finally:
        for each in running:
            each.stop()
