"""Rows of whole conversations, the validation split, and the order of an epoch."""

from collections import Counter

import pytest

from mhc import data
from mhc.data.batches import ValidationLoader, make_batch
from mhc.data.chat import packing
from mhc.data.chat.corpus import prepare_chat
from mhc.data.chat.packing import ChatSource, split_sources
from mhc.data.sampler import Mixture, Sampler
from mhc.errors import UsageError
from tests.data.conversations import assistant, documents, jsonl, sums, user

LENGTH = 96


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Puts the ends of blocks inside conversations, and packs in several parts."""
    monkeypatch.setattr(packing, "_SCAN_TOKENS", 37)
    monkeypatch.setattr(packing, "_PACKED_TOGETHER", 32)


@pytest.fixture
def source(tmp_path):
    def source(records, val=None, name="chat"):
        corpora = [
            each
            and prepare_chat(jsonl(tmp_path / f"{name}{n}.jsonl", each), data.load_tokenizer("bytes"), progress=False)
            for n, each in enumerate((records, val))
        ]
        return ChatSource(name, corpora[0], "val", corpora[1])

    return source


def by_hand(record):
    ids, targets = [], []
    for message in record["messages"]:
        header, text = list(f"{message['role'].capitalize()}:\n".encode()), [*message["content"].encode(), 256]
        ids += header + text
        targets += [-100] * len(header) + (text if message["role"] == "assistant" else [-100] * len(text))
    return tuple(ids[:-1]), tuple(targets[1:])


def contents(rows):
    return Counter(
        document for batch in ValidationLoader(rows, LENGTH, 5, slice(None)) for document in documents(batch)
    )


@pytest.mark.parametrize("packed", [True, False])
def test_each_conversation_is_whole_in_one_split(source, packed):
    records = sums(100)
    ((train, val),) = split_sources([source(records)], 0.1, LENGTH)
    train.packed = val.packed = packed
    assert contents(train) + contents(val) == Counter(map(by_hand, records))
    assert (train.conversations, val.conversations, contents(val).total()) == (90, 10, 10)
    assert len(train) - 90 > 0.8 * train.count * LENGTH if packed else train.count == 90
    for batch in ValidationLoader(val, LENGTH, 16, slice(None)):
        assert (batch.targets[~batch.mask] == -100).all()
        assert (batch.document_ids is not None) == packed


def test_an_epoch_draws_each_row_once_and_a_position_resumes(source):
    ((train, _),) = split_sources([source(sums(100))], 0.1, LENGTH)

    def draw(sampler, count):
        return list(documents(make_batch(sampler.draw(count), LENGTH, None, [train])))

    sampler, resumed, reseeded = (Sampler(Mixture([train], [1]), seed, LENGTH) for seed in (0, 0, 1))
    first = draw(sampler, 7)
    resumed.load_state_dict(sampler.state_dict())
    reseeded.load_state_dict(sampler.state_dict())
    rest, second = draw(sampler, train.count - 7), draw(sampler, train.count)
    assert Counter(first + rest) == Counter(second) == contents(train)
    assert first + rest != second
    assert draw(resumed, 2 * train.count - 7) == rest + second
    assert Counter(draw(reseeded, train.count - 7)) == Counter(rest)


def test_a_conversation_that_is_too_long_is_counted_and_never_cut(source):
    fits, over = ({"messages": [user("q"), assistant("a" * (LENGTH - 19 + extra))]} for extra in (0, 1))
    assert len(by_hand(fits)[0]) == LENGTH
    with pytest.warns(UserWarning, match="1 of the 12 conversations of chat are left out.*=96; the longest needs 97"):
        ((train, val),) = split_sources([source([*sums(10), fits, over])], 0.1, LENGTH)
    assert contents(train) + contents(val) == Counter(map(by_hand, [*sums(10), fits]))
    with pytest.raises(UsageError, match=r"all 3 conversations of chat are longer than data\.seq_len=8"):
        split_sources([source(sums(3))], 0.1, 8)


def test_no_copy_of_a_validated_conversation_is_trained_on(source):
    sources = [source(sums(20) * 2), source(sums(40), name="more"), source(sums(50), sums(60)[45:], name="given")]
    with pytest.warns(UserWarning, match="are copies of ones that are validated on"):
        splits = split_sources(sources, 0.2, LENGTH)
    trained, validated = (set().union(*map(contents, side)) for side in zip(*splits, strict=True))
    assert not trained & validated
    assert trained | validated == set(map(by_hand, sums(60)))
    assert max(contents(splits[0][1]).values()) == 1


def test_a_split_needs_two_conversations(source):
    with pytest.raises(UsageError, match="only one distinct conversation"):
        split_sources([source(sums(1) * 5)], 0.1, LENGTH)
    with pytest.raises(UsageError, match="every conversation of chat is also validated on"):
        split_sources([source(sums(2), sums(3))], 0.1, LENGTH)
    assert [rows.conversations for rows in split_sources([source(sums(2))], 0.1, LENGTH)[0]] == [1, 1]


def test_validation_is_capped(source, monkeypatch):
    monkeypatch.setattr(packing, "MAX_VALIDATION_TOKENS", 100)
    ((_, val),) = split_sources([source(sums(300))], 0.5, LENGTH)
    assert 40 < len(val) <= 100
