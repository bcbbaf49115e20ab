"""The goodput benchmark's measure of a kill, on made-up steps whose losses are known."""

import math
import random
from statistics import mean

import pytest

from kills.contenders import Step
from kills.costs import kill_costs


def costs_of_kills(pause, repeated=0):
    """25 kills, 80 steps apart. Steps of 125 ms jitter by 2%, and drift by 5% within minutes."""
    chance = random.Random(1)
    steps, kills, now, number = [], [], 0.0, 0
    for epoch in range(26):
        for _ in range(80):
            now += 0.125 * (1 + 0.05 * math.sin(now / 20) + chance.gauss(0, 0.02))
            number += 1
            steps.append(Step(now, number, 8, epoch))
        kills.append(now + min(pause, 0.06) + 1e-6)
        now, number = now + pause, number - repeated
    return kill_costs(steps, kills[:-1], 8)


@pytest.mark.parametrize("repeated", [0, 2])
def test_a_tenth_of_a_point_is_resolved_although_the_pace_drifts(repeated):
    costs = costs_of_kills(0.1, repeated)
    assert mean(each.lost for each in costs) == pytest.approx(0.1 + 0.125 * repeated, abs=0.005)
    assert mean(each.beyond for each in costs) == pytest.approx(0.04 + 0.125 * repeated, abs=0.005)


def test_no_kill_gains_time():
    assert min(each.beyond for each in costs_of_kills(0)) == 0
