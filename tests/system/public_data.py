"""Public data that the repository does not hold. A variable says where each set is."""

import os
from pathlib import Path

import pytest

from stint_job import ROOT


def locate(variable, usual):
    """The path, and the mark for the tests that need it."""
    path = Path(os.environ.get(variable, ROOT.parent / "shared/data" / usual))
    return path, pytest.mark.skipif(not path.exists(), reason=f"no public data at {variable}")


FAULT_TRACE, needs_fault_trace = locate("STINT_FAULT_TRACE", "faults/fault_trace.json")
HEALTH, needs_health = locate("STINT_HEALTH_CAPTURES", "health")
SHAKESPEARE, needs_shakespeare = locate("STINT_SHAKESPEARE", "text/tinyshakespeare.txt")
TOPOLOGIES, needs_topologies = locate("STINT_TOPOLOGY_CAPTURES", "topology")
