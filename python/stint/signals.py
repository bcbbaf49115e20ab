"""Leaves to the job the signals that Python and its workers would otherwise act on first."""

import os
import signal
import threading
from typing import ClassVar


class Signals:
    """In force from its construction until `release`."""

    _holders: ClassVar[set["Signals"]] = set()

    def __init__(self) -> None:
        self._holders.add(self)
        # Python would raise KeyboardInterrupt anywhere, even in an update. The job saves first.
        is_main = threading.current_thread() is threading.main_thread()
        self._has_ctrl_c = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._has_ctrl_c:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def release(self) -> None:
        self._holders.remove(self)
        if self._has_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @classmethod
    def after_fork(cls) -> None:
        """A DataLoader's worker would die of the notice that its trainer needs a last step for."""
        if cls._holders:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=pass_on_parents_sigterm, daemon=True).start()


def pass_on_parents_sigterm() -> None:
    while True:
        if signal.sigwaitinfo({signal.SIGTERM}).si_pid in (os.getppid(), os.getpid()):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            signal.raise_signal(signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


os.register_at_fork(after_in_child=Signals.after_fork)
