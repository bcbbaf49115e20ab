"""Runs topology_probe, with no variables but those that a test gives it."""

import json
import subprocess

from stint_job import BIN

PROBE = BIN / "topology_probe"


def run_probe(*arguments, under=(), **variables):
    command = [*under, PROBE, *map(str, arguments)]
    given = {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=given, capture_output=True, text=True, check=False)


def probe(*arguments, **options):
    done = run_probe(*arguments, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def each(items, key):
    return [item[key] for item in items]


def unknown(host, source):
    """Why the source told nothing, or not everything."""
    return "; ".join(line for line in host["unknowns"] if line.startswith(source))
