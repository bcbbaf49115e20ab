"""The library's exceptions, and the exit statuses by which `stint run` learns of them."""

import sys
from types import TracebackType

from stint import _host

# The library's messages give some remedies in the terms of C++.
REMEDIES = {
    "add it as a tensor with a region for each rank": "mark it as stint.PerRank",
    "pass the update as `stint::communicating`": "pass `communicates=True`",
    "call its `add_to(state)` before the job runs": "give it to `restore`",
}


class Regroup(BaseException):
    """The generation is over. Let it pass: `Job.run` then calls the body again.

    Like KeyboardInterrupt it is no Exception, so `except Exception` does not swallow it.
    """


class Preempted(BaseException):
    """The job has been told to give its machines back. All that was committed is saved."""


class Interrupted(Preempted, KeyboardInterrupt):
    """The same for Ctrl-C."""


class Error(Exception):
    """The base of the library's errors."""


class ConfigError(Error, ValueError):
    """Bad usage or input: running the same thing again fails the same way."""

    def __str__(self) -> str:
        text = super().__str__()
        for in_cpp, in_python in REMEDIES.items():
            text = text.replace(in_cpp, in_python)
        return text


class StorageError(Error, OSError):
    """A store could not do what was asked."""


class DamageError(Error):
    """Stored bytes are missing, or are not the ones that were written."""


class FatalError(Error):
    """This process cannot go on, but another could."""


class NoProgressError(Error):
    """The same fault keeps coming back."""


class ExitStatuses:
    """A `sys.excepthook` that ends the process as `stint::guarded_main` would."""

    def __init__(self) -> None:
        self._next = sys.excepthook

    @classmethod
    def install(cls) -> None:
        if not isinstance(sys.excepthook, cls):
            sys.excepthook = cls()

    def __call__(
        self, kind: type[BaseException], problem: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(problem, Error | Preempted | Regroup):
            raise SystemExit(_host.report(problem))
        self._next(kind, problem, trace)
