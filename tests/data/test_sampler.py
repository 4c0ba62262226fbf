"""Each token is its own position, so a window shows where it was drawn from."""

import json

import numpy as np
import pytest

from mhc import data
from mhc.data.sampler import Sampler

SOURCES = [np.arange(4000), 10_000 + np.arange(3000)]


def resumed(sampler, weights=None, **changes):
    mixture = data.Mixture(sampler.mixture.sources, weights) if weights else sampler.mixture
    new = Sampler(mixture, **{"seed": sampler.seed, "seq_len": sampler.seq_len} | changes)
    new.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return new


def starts(windows):
    return [int(window[0]) for window in windows]


def rest_of_epoch(sampler):
    windows = []
    while True:
        drawn = sampler.draw(1)
        if sampler.state_dict()["sources"][0]["epoch"]:
            return windows
        windows += drawn


def inputs(windows):
    return [int(token) for window in windows for token in window[:-1]]


@pytest.mark.parametrize("stop", [0, 1, 100, 499, 2000])
def test_any_batch_sizes_and_ranks_draw_one_order(stop):
    mixture = data.Mixture(SOURCES, [3, 1])
    expected = mixture.batch(seed=1, step=0, batch_size=stop + 24, seq_len=8)[0][:, 0].tolist()
    first = Sampler(mixture, 1, 8)
    drawn = first.draw(stop)
    assert starts(Sampler(mixture, 1, 8, drawn=stop).draw(24)) == expected[stop:]
    ranks = {rows: resumed(first) for rows in (0, 2, 4)}
    for _ in range(4):
        for row, sampler in ranks.items():
            drawn += sampler.draw(6, slice(row, row + 2))
    assert starts(drawn) == expected


@pytest.mark.parametrize("weights", [[1, 3], [0, 1], [5, 1]])
def test_with_new_weights_each_source_continues_where_it_was(weights):
    sampler = Sampler(data.Mixture(SOURCES, [3, 1]), 0, 8)
    before = starts(sampler.draw(321))
    sampler = resumed(sampler, weights)
    after = starts(sampler.draw(600))
    assert sum(start < 10_000 for start in after) == 600 * weights[0] // sum(weights)
    drawn = before + after + starts(resumed(sampler, [3, 1]).draw(50))
    for tokens in SOURCES:
        own = [start for start in drawn if tokens[0] <= start <= tokens[-1]]
        assert own == data.training_batch(tokens, seed=0, step=0, batch_size=len(own), seq_len=8)[0][:, 0].tolist()


@pytest.mark.parametrize("size", [300, 4000])
@pytest.mark.parametrize(
    "stages",
    [
        [(1, 8)],
        [(0, 4)],
        [(0, 5)],
        [(0, 16)],
        [(0, 20)],
        [(1, 8), (0, 8)],
        [(0, 32), (0, 8)],
        [(2, 16), (3, 4), (3, 6)],
    ],
)
def test_a_new_seed_or_length_finishes_the_epoch_with_no_repeat(size, stages):
    sampler = Sampler(data.Mixture([np.arange(size)], [1]), 0, 8)
    seen = inputs(sampler.draw(size // 80))
    offset = min(seen) % 8
    for seed, seq_len in stages:
        sampler = resumed(sampler, seed=seed, seq_len=seq_len)
        seen += inputs(sampler.draw(2))
    seen += inputs(rest_of_epoch(resumed(sampler)))
    assert len(set(seen)) == len(seen)
    # Any stretch that is left is too short for a window wherever the cuts fall; with cuts that line up, none is.
    gaps = np.diff(sorted(seen)) - 1
    assert gaps.max() < (1 if 8 % seq_len == 0 else 2 * seq_len - 1)
    assert min(seen) < offset + 3 * seq_len
    assert max(seen) > size - 3 * seq_len


def test_a_new_seed_gives_a_new_order_and_then_its_own_epochs():
    mixture = data.Mixture(SOURCES[:1], [1])
    sampler = Sampler(mixture, 0, 8, drawn=100)
    other = resumed(sampler, seed=1)
    assert starts(resumed(other).draw(20)) != starts(sampler.draw(20))
    rest_of_epoch(other)
    assert starts(other.draw(20)) == starts(Sampler(mixture, 1, 8, drawn=499 + 1).draw(20))


def test_a_resume_within_a_changed_epoch_is_exact():
    sampler = resumed(Sampler(data.Mixture(SOURCES, [3, 1]), 0, 8, drawn=100), seed=1, seq_len=12)
    sampler.draw(30)
    assert starts(resumed(sampler).draw(900)) == starts(sampler.draw(900))
