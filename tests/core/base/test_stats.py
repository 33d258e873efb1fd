import random

import pytest

from crosspath.base import stats


def rounds(scale, seed, drift=0.3):
    """Both sides of a comparison drift together, as on a shared machine."""
    machine, own = random.Random(0), random.Random(seed)
    speeds = [1 + drift * machine.random() for _ in range(16)]
    return [[scale * speed * own.lognormvariate(0, 0.04) for _ in range(5)] for speed in speeds]


@pytest.mark.parametrize(
    "scale, expected", [(1, "tie"), (1.02, "tie"), (1.15, "slower"), (0.85, "faster")]
)
def test_a_winner_needs_an_interval_and_a_margin(scale, expected):
    ratios = (stats.speedup(rounds(scale, seed), rounds(1, seed + 99), True) for seed in range(10))
    assert {stats.verdict(ratio) for ratio in ratios} == {expected}


def test_rounds_that_were_not_interleaved_get_a_wider_interval():
    paired, apart = (stats.speedup(rounds(1, 1), rounds(1, 2), p) for p in (True, False))
    assert apart.low < paired.low < paired.high < apart.high


def test_one_stalled_round_and_a_dropped_one_do_not_move_the_latency():
    assert stats.latency([[1.0, 1.0]] * 9 + [[500.0], []]) == stats.Interval(1.0, 1.0, 1.0)
