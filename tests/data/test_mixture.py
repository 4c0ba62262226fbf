import hashlib
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mhc import data
from mhc.data.sources import source_names
from mhc.errors import UsageError
from mhc.training.data import TextData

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


@pytest.fixture
def text_data(write, tmp_path, monkeypatch):
    """The data module, among files that each hold one letter: their name's."""
    monkeypatch.chdir(tmp_path)
    for name, size in {"a": 100, "b": 2000, "c/c": 100, "c/v": 50, "w": 30}.items():
        write(f"{name}.txt", name[-1] * size)

    def text_data(**changes):
        settings = {"val_path": None, "val_fraction": 0.1, "tokenizer": "bytes", "text_field": "text"}
        settings |= {"encoding": None, "seq_len": 4, "batch_size": 4} | changes
        module = TextData({"data": settings, "seed": 0, "model": {}, "trainer": {"limit_val_batches": 2}})
        module.shard, module.trainer = (0, 1), SimpleNamespace(global_step=0)
        return module

    return text_data


def letters(batches):
    return Counter(chr(id) for batch in batches for id in batch[1].flatten().tolist() if 0 <= id < 256)


def trained_on(module):
    return letters(islice(module.train_dataloader(), 50))


def validated_on(module):
    return {name: letters(loader) for name, loader in module.validation_loaders().items()}


def test_weighted_sources_are_each_validated_on_their_own_end(text_data):
    module = text_data(path=["a.txt", "b.txt", "w.txt"], weights=[3, 1, 0])
    assert trained_on(module) == {"a": 600, "b": 200}
    assert validated_on(module) == {"a": {"a": 9}, "b": {"b": 199}, "w": {"w": 2}}
    assert module.val_shares == {"a": 0.75, "b": 0.25, "w": 0}
    assert [(len(loader), len(list(loader))) for loader in module.val_dataloader()] == [(1, 1), (2, 2), (1, 1)]


def test_without_weights_a_list_is_one_corpus(text_data, prepare):
    module, corpus = text_data(path=["a.txt", "b.txt"]), prepare(["a.txt", "b.txt"])
    expected = data.training_batch(corpus.tokens[:-210], seed=0, step=0, batch_size=4, seq_len=4)
    assert_close(next(module.train_dataloader()), expected)
    assert module.identity == {"sha256": corpus.sha256, "tokens": 2101, "trained": 1891}
    assert list(module.val_shares.values()) == [1]


@pytest.mark.parametrize(
    ("val_path", "expected"),
    [([None, "c/v.txt"], {"a": {"a": 9}, "c": {"v": 49}}), ("c/v.txt", {"val": {"v": 49}})],
)
def test_validation_paths_are_one_for_each_source_or_one_for_all(text_data, val_path, expected):
    with pytest.warns(UserWarning, match="left out of training"):
        module = text_data(path=["a.txt", "c"], weights=[1, 1], val_path=val_path)
    assert validated_on(module) == expected
    assert trained_on(module) == {"a": 400, "c": 400}


def test_sources_that_share_a_file_are_pointed_out(text_data):
    with pytest.warns(UserWarning, match=r"v\.txt is in two sources"):
        text_data(path=["c", "c/v.txt"], weights=[1, 1])


def test_ranks_share_each_validation_target_once_in_equally_many_batches(text_data):
    module, loaders = text_data(path="b.txt"), []
    for rank in range(2):
        module.shard = (rank, 2)
        loaders += module.validation_loaders().values()
    assert [len(list(loader)) for loader in loaders] == [13, 13]
    assert letters(loaders[0]) + letters(loaders[1]) == {"b": 199}


def test_masking_adds_document_ids_to_every_batch(text_data, write):
    write("d.jsonl", '{"text": "xy"}\n' * 100)
    module = text_data(path="d.jsonl", mask_documents=True)
    for inputs, _, ids in [next(module.train_dataloader()), next(iter(module.val_dataloader()[0]))]:
        assert_close(ids.diff() == 1, inputs[:, 1:] == 256)
        assert ids.diff().any()


@pytest.mark.filterwarnings("ignore:.*left out", "ignore:.*beside its records")
def test_a_checkpoint_of_the_release_keeps_the_corpus_that_it_began_with(text_data, write):
    table = write("c/t.csv", "id,text\n1,t\n").read_bytes()
    ids = np.array([*b"c" * 100, 256, *table, 256, *b"v" * 50], "<u4")
    released = {"sha256": hashlib.sha256(ids).hexdigest(), "tokens": len(ids), "trained": len(ids)}
    module = text_data(path="c", val_path="c/v.txt")
    module.adopt(released | {"sha256": "another corpus"})
    assert set(trained_on(module)) <= {"c", "t"}
    with pytest.warns(UserWarning, match="goes on with the corpus that it began with"):
        module.adopt(released)
    assert module.identity == released
    assert {"v", ","} <= set(trained_on(module))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": [1]}, "data.weights has 1 entries and data.path has 2"),
        ({"path": "a.txt"}, "data.weights has 2 entries and data.path has 1"),
        ({"weights": [0, 0]}, "not all 0"),
        ({"weights": [2, -1]}, "0 or more"),
        ({"path": ["a.txt", "a.txt"]}, "names a.txt twice"),
        ({"val_path": ["w.txt"]}, "data.val_path has 1 entries"),
        ({"seq_len": 95}, "in the source a.txt, the corpus is too short"),
    ],
)
def test_a_bad_mixture_names_the_key(text_data, changes, message):
    with pytest.raises(UsageError, match=message):
        text_data(**{"path": ["a.txt", "b.txt"], "weights": [1, 1]} | changes)
