import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc.data import split, training_batch, validation_batch, validation_windows
from mhc.errors import UsageError

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
# Each token is its own position, so a batch shows where it was taken.
TOKENS = np.arange(100_001, dtype=np.uint32)


def starts(seed=0, step=0, batch_size=8, seq_len=10, tokens=TOKENS, **options):
    inputs, _ = training_batch(tokens, seed=seed, step=step, batch_size=batch_size, seq_len=seq_len, **options)
    return inputs[:, 0].tolist()


@quick
@given(st.integers(1, 9), st.integers(1, 200), st.integers(0, 2**64), st.integers(0, 10**9))
def test_rows_are_runs_of_the_corpus_and_targets_are_one_ahead(seq_len, spare, seed, step):
    tokens = TOKENS[: seq_len + spare]
    inputs, targets = training_batch(tokens, seed=seed, step=step, batch_size=5, seq_len=seq_len)
    assert (inputs.shape, inputs.dtype, targets.dtype) == ((5, seq_len), torch.int64, torch.int64)
    assert torch.equal(inputs, inputs[:, :1] + torch.arange(seq_len))
    assert torch.equal(targets, inputs + 1)


def test_a_batch_depends_on_seed_and_step_alone():
    first = starts(step=3)
    torch.manual_seed(1)
    assert starts(step=4) != first != starts(seed=1, step=3)
    assert starts(step=3) == first


def test_the_order_stays_as_it_is_so_that_older_runs_resume_exactly():
    assert starts(seed=0, step=2, batch_size=3) == [27907, 50747, 44857]


def test_ranks_and_micro_batches_share_out_one_batch():
    assert starts(rows=slice(3)) + starts(rows=slice(3, 8)) == starts()
    assert starts(rows=slice(8, 8)) == []


@quick
@given(st.integers(2, 300), st.integers(0, 1000))
def test_an_epoch_takes_each_window_once(windows, seed):
    taken = sorted(starts(seed, 1, windows, 4, TOKENS[: 4 * windows + 5]))
    assert taken == list(range(taken[0], taken[0] + 4 * windows, 4))


def test_epochs_are_shuffled_anew_and_between_them_reach_both_ends():
    first, second = (starts(step=epoch, batch_size=999, seq_len=100) for epoch in (0, 1))
    assert abs(np.corrcoef([range(999), first, second, np.roll(first, 1)]) - np.eye(4)).max() < 0.15
    assert set(starts(batch_size=500, seq_len=4, tokens=TOKENS[:20])) == set(range(16))


@quick
@given(st.integers(2, 60), st.integers(1, 20))
def test_validation_has_every_token_but_the_first_as_a_target_once(count, seq_len):
    windows = validation_windows(TOKENS[:count], seq_len)
    inputs, targets = validation_batch(TOKENS[:count], range(windows + 2), seq_len)
    real = targets != -100
    assert targets[real].tolist() == list(range(1, count))
    assert inputs[real].tolist() == list(range(count - 1))
    assert real.any(1).tolist() == [True] * windows + [False] * 2


def test_validation_is_the_end_of_the_corpus_and_is_capped():
    train, val = split(TOKENS[:100], 0.1, 8)
    assert (train.tolist(), val.tolist()) == (list(range(90)), list(range(90, 100)))
    train, val = split(np.broadcast_to(np.uint16(0), 10**9), 0.1, 8)
    assert (len(train), len(val)) == (10**9 - 150_000, 150_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split(TOKENS[:100], 0.1, 90), "90 tokens to train on.*needs 91"),
        (lambda: split(TOKENS[:100], 0.01, 8), "raise data.val_fraction"),
        (lambda: split(TOKENS, 1.0, 8), "between 0 and 1"),
        (lambda: starts(tokens=TOKENS[:10]), "lower data.seq_len"),
        (lambda: starts(seq_len=0), "data.seq_len is 0"),
        (lambda: starts(batch_size=0), "data.batch_size is 0"),
        (lambda: validation_windows(TOKENS[:1], 8), "validation set is too short"),
        (lambda: validation_batch(TOKENS, [-1], 8), "window -1"),
    ],
)
def test_sizes_that_cannot_work_are_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call()
