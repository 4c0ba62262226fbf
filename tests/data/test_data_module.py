import gzip
import hashlib
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mhc import data
from mhc.config import Config
from mhc.data import duplicates
from mhc.errors import UsageError
from mhc.training.data import TextData
from tests.data.megatron import write_megatron


@pytest.fixture
def text_data(write, tmp_path, monkeypatch):
    """The data module, among files that each hold one letter: their name's."""
    monkeypatch.chdir(tmp_path)
    for name, size in {"a": 100, "b": 2000, "c/c": 100, "c/v": 50, "w": 30}.items():
        write(f"{name}.txt", name[-1] * size)

    def text_data(header=None, seed=0, **changes):
        values = {"data": {"seq_len": 4, "batch_size": 4} | changes, "seed": seed, "trainer": {"limit_val_batches": 2}}
        module = TextData(Config.from_dict(values | {"run_dir": "run"}), header)
        module.shard = (0, 1)
        module.trainer = SimpleNamespace(global_step=header["global_step"] if header else 0)
        module.trainer.should_stop = False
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
    assert [len(list(loader)) for loader in module.val_dataloader()] == [1, 2, 1]
    module.trainer.should_stop = True
    assert [len(list(loader)) for loader in module.val_dataloader()] == [1, 13, 1]


def test_without_weights_a_list_is_one_corpus(text_data, prepare):
    module, corpus = text_data(path=["a.txt", "b.txt"]), prepare(["a.txt", "b.txt"])
    expected = data.training_batch(corpus.tokens[:-210], seed=0, step=0, batch_size=4, seq_len=4)
    assert_close(next(module.train_dataloader())[:2], expected)
    assert module.identity == {"sha256": corpus.sha256, "tokens": 2101, "trained": 1891, "reader": 3}
    assert list(module.val_shares.values()) == [1]


@pytest.mark.parametrize(
    ("val_path", "expected"),
    [([None, "c/v.txt"], {"a": {"a": 9}, "c": {"v": 49}}), ("c/v.txt", {"val": {"v": 49}})],
)
def test_validation_paths_are_one_for_each_source_or_one_for_all(text_data, val_path, expected):
    with pytest.warns(UserWarning, match="left out"):
        module = text_data(path=["a.txt", "c"], weights=[1, 1], val_path=val_path)
    assert validated_on(module) == expected
    assert trained_on(module) == {"a": 400, "c": 400}


@pytest.mark.parametrize("order", [1, -1])
def test_a_source_inside_another_is_left_out_of_that(text_data, order):
    with pytest.warns(UserWarning, match=r"v\.txt is also in the source c/v\.txt, so the repeat is left out"):
        module = text_data(path=["c", "c/v.txt"][::order], weights=[1, 0][::order])
    assert trained_on(module) == {"c": 800}
    assert validated_on(module) == {"c": {"c": 9}, "v": {"v": 4}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"path": "a.txt", "val_path": "a.txt"}, "a.txt is also in data.val_path"),
        ({"path": "a.txt", "val_path": "copy.txt"}, "a.txt is the same text as copy.txt in data.val_path"),
        ({"path": "a.txt", "val_path": "a.bin"}, "a.txt has the same tokens as data.val_path=a.bin"),
        ({"path": ["a.txt", "copy.txt"], "weights": [1, 1]}, "leaves the source copy.txt nothing"),
        ({"path": ["a.txt", "a.bin"], "weights": [1, 1]}, "a.bin has the same tokens as the source a.txt"),
        ({"path": ["a.txt", "b.txt"], "weights": [1, 1], "val_path": [None, "copy.txt"]}, "source a.txt nothing"),
    ],
)
def test_a_source_that_is_all_repeats_is_refused(text_data, write, changes, message):
    write("copy.txt", "a" * 100)
    write("a.bin", b"a\0" * 100)
    with pytest.raises(UsageError, match=message):
        text_data(**changes)


@pytest.mark.parametrize("val_path", ["head.jsonl", "tail.txt", "tail.bin"])
def test_validation_text_that_was_copied_out_of_the_corpus_is_refused(text_data, write, monkeypatch, val_path):
    monkeypatch.setattr(duplicates, "_BLOCK_TOKENS", 100)
    lines = [f'{{"text": "{n} squared is {n * n}"}}\n' for n in range(40)]
    write("all/records.jsonl", "".join(lines))
    write("head.jsonl", "".join(lines[:9]))
    text = " ".join(map(str, range(300)))
    write("all/text.txt", text[:900])
    write("tail.txt", text[700:900] + "\n")
    write("tail.bin", np.frombuffer(text[700:900].encode(), np.uint8).astype("<u2").tobytes())
    write("rest.txt", text[800:])
    with pytest.warns(UserWarning, match="beside its records"):  # noqa: PT031
        text_data(path="all", val_path="rest.txt")
        with pytest.raises(UsageError, match=f"data.val_path={val_path} is also inside all"):
            text_data(path="all", val_path=val_path)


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
    for inputs, _, ids, _ in [next(module.train_dataloader()), next(iter(module.val_dataloader()[0]))]:
        assert_close(ids.diff() == 1, inputs[:, 1:] == 256)
        assert ids.diff().any()


def test_masking_follows_an_index_through_the_split(text_data, tmp_path):
    write_megatron(tmp_path / "m", [[[number] * (number % 3 + 1)] for number in range(200)])
    module = text_data(path="m", mask_documents=True)
    for inputs, targets, ids, _ in [*islice(module.train_dataloader(), 20), *module.validation_loaders()["m"]]:
        real = targets[:, 1:] >= 0
        assert_close(ids.diff()[real], inputs.diff()[real])


def test_masking_follows_the_start_token_that_the_tokenizer_declares(text_data, write, tokenizer_files):
    write("s.bin", np.array([1, 10, 11] * 100, "<u2").tobytes())
    module = text_data(path="s.bin", mask_documents=True, tokenizer=str(tokenizer_files["llama"]))
    inputs, _, ids, _ = next(module.train_dataloader())
    assert_close(ids, (inputs == 1).cumsum(1))


@pytest.mark.parametrize(("name", "pack"), [("x.bin", bytes), ("x.bin.gz", gzip.compress)])
def test_masking_is_refused_on_token_files_that_show_no_documents(text_data, write, name, pack):
    write(name, pack(b"x\0" * 100))
    with pytest.raises(UsageError, match=rf"mask_documents=true finds no end token \(256\) or index .* in {name}"):
        text_data(mask_documents=True, path=["c", name], weights=[1, 1])
    one_text = text_data(mask_documents=True, path=["b.txt", name], weights=[1, 0])
    assert not next(one_text.train_dataloader()).document_ids.any()


def header_of(module, step):
    header = {"global_step": step, "config": module.config.stored(), "corpus": module.identity}
    return header | {"tokenizer": module.tokenizer.state(), "data_position": module.position(step)}


@pytest.mark.parametrize("stores_position", [True, False])
def test_a_resume_continues_after_the_last_finished_step_whatever_was_fetched(text_data, write, stores_position):
    write("n.bin", np.arange(256, dtype="<u2").tobytes())
    first = text_data(path="n.bin")
    fetched = torch.cat([batch.inputs for batch in islice(first.train_dataloader(), 8)])
    header = header_of(first, 5) | ({} if stores_position else {"data_position": None})
    second = text_data(header, path="n.bin", batch_size=2)
    assert_close(torch.cat([batch.inputs for batch in islice(second.train_dataloader(), 3)]), fetched[20:26])
    third = text_data(header_of(second, 6), path="n.bin", batch_size=3)
    assert_close(next(third.train_dataloader()).inputs, fetched[22:25])
    other = text_data(header, path="n.bin", seed=1, seq_len=2)
    rest = torch.cat([batch.inputs.flatten() for batch in islice(other.train_dataloader(), 15)]).tolist()
    assert len({*rest, *fetched[:20].flatten().tolist()}) == 120 + 80


TABLE = b"id,text\n1,t\n"
ROWS = b'text\n"one\ntwo\nthree"\n'


@pytest.mark.filterwarnings("ignore:.*beside its records")
@pytest.mark.parametrize(
    ("changes", "documents"),
    [
        ({"path": ["c", "t.csv"], "val_path": "c/v.txt"}, [b"c" * 100, b"v" * 50, TABLE]),
        ({"path": "a.txt", "val_path": "a.txt"}, [b"a" * 100]),
        ({"path": ["a.txt", "copy.txt", "a.txt", "c"], "val_path": "c/v.txt"}, [b"a" * 100, b"a" * 100, b"c" * 100]),
        ({"path": ["rows.tsv", "part-0"], "val_path": "w.txt"}, [b"one\ntwo\nthree", b"record"]),
        ({"path": "m.bin", "val_path": "w.txt"}, [b"\1\0\2\0\3\0"]),
    ],
    ids=["0.1", "validated on", "copies", "guessed", "index"],
)
def test_an_old_checkpoint_keeps_the_corpus_that_it_began_with(text_data, write, tmp_path, changes, documents):
    for name, content in {
        "t.csv": TABLE,
        "copy.txt": "a" * 100,
        "rows.tsv": ROWS,
        "part-0": '{"text": "record"}',
    }.items():
        write(name, content)
    write_megatron(tmp_path / "m", [[[1, 2, 3]]])
    ids = np.array([id for document in documents for id in (256, *document)][1:], "<u4")
    header = {
        "global_step": 3,
        "config": {"data": {"seq_len": 4, "batch_size": 4, "tokenizer": "bytes"} | changes, "seed": 0},
        "tokenizer": {"version": 1, "kind": "bytes", "name": "bytes"},
        "corpus": {"sha256": hashlib.sha256(ids).hexdigest(), "tokens": len(ids), "trained": len(ids)},
    }
    for step in (3, 4):  # The second resume is from a checkpoint of today.
        with pytest.warns(UserWarning, match="resumes on the corpus that it began with"):
            module = text_data(header, **changes)
        expected = data.training_batch(ids, seed=0, step=step, batch_size=4, seq_len=4)
        assert_close(next(module.train_dataloader())[:2], expected)
        header = header_of(module, step + 1)


def test_another_corpus_shows_in_the_identity(text_data):
    header = header_of(text_data(path="a.txt"), 0)
    assert text_data(header, path="b.txt").identity["sha256"] != header["corpus"]["sha256"]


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
