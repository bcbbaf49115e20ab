"""A job with one launcher for each of several hosts, which differ only in their names."""

import contextlib

from support import Job


@contextlib.contextmanager
def hosts(run_dir, count, options, program, env=None):
    """Gives the jobs of host0, host1 and so on. In `env`, {host} stands for each one's name."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name in (f"host{i}" for i in range(count)):
            own = {key: str(value).replace("{host}", name) for key, value in (env or {}).items()}
            job = Job(run_dir, f"--processes 1 {options}", program, own | {"STINT_HOST": name})
            jobs[name] = stack.enter_context(job)
        yield jobs


def hosts_of(generation):
    return sorted(member["host"] for member in generation["members"])
