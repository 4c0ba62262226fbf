from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mhc import data
from mhc.data.sources import source_names

SOURCES = [np.arange(50), 1000 + np.arange(5000), 10_000 + np.arange(300)]
SHAPE = {"seed": 3, "batch_size": 6, "seq_len": 4}


@pytest.mark.parametrize("weights", [[3, 1, 2], [0.7, 0.01, 0.29], [0, 1, 1], [1, 0, 0], [1, 1e6, 1]])
def test_every_stretch_of_a_run_has_the_shares_whatever_the_sizes(weights):
    mixture, counts = data.Mixture(SOURCES, weights), Counter()
    for sequence in range(600):
        source, index = mixture.locate(sequence)
        assert index == counts[source]
        counts[source] += 1
        for which, weight in enumerate(weights):
            assert abs(counts[which] - (sequence + 1) * weight / sum(weights)) < (2 if weight else 1)


def test_each_source_gives_the_sequences_that_it_would_alone():
    mixture = data.Mixture(SOURCES, [3, 1, 2])
    inputs, targets = map(torch.cat, zip(*(mixture.batch(step=step, **SHAPE) for step in range(10)), strict=True))
    assert_close(targets, inputs + 1)
    for tokens, count in zip(SOURCES, [30, 10, 20], strict=True):
        alone, _ = data.training_batch(tokens, step=0, **SHAPE | {"batch_size": count})
        assert_close(inputs[(inputs[:, 0] >= tokens[0]) & (inputs[:, 0] <= tokens[-1])], alone)


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    whole = data.Mixture(SOURCES, [3, 1, 2]).batch(step=10**12, **SHAPE)[0]
    scaled = data.Mixture(SOURCES, [0.3, 0.1, 0.2])
    assert_close(torch.cat([scaled.batch(step=10**12, rows=slice(i, i + 2), **SHAPE)[0] for i in (0, 2, 4)]), whole)
    assert not torch.equal(scaled.batch(step=10**12, **SHAPE | {"seed": 4})[0], whole)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["data/web.jsonl.zst", "~/my code"], ["web", "my_code"]),
        (["web/train.bin", "code/train.bin"], ["web", "code"]),
        (["a/web/**/*.txt", ["code/*", "more"], 2024], ["web", "code", "2024"]),
        (["a.txt", "a.jsonl", "*"], ["a_0", "a_1", "corpus_2"]),
    ],
)
def test_sources_get_distinct_names(paths, names):
    assert source_names(paths) == names


def test_an_end_token_opens_the_next_document():
    ids = data.document_ids(torch.tensor([[1, 2, 9, 3, 9], [9, 1, 1, 1, 1]]), end_id=9)
    assert ids.tolist() == [[0, 0, 1, 1, 2], [1, 1, 1, 1, 1]]
