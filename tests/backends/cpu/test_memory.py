import copy

import pytest
import torch

from mhc import ops
from mhc.backends.cpu import memory
from mhc.backends.cpu.memory import MIB, Pool
from mhc.errors import UsageError


@pytest.fixture(autouse=True)
def new_pool():
    memory.release()
    yield
    memory.release()


def large(value):
    """A result of 2 MiB, filled with the value."""
    return ops.combine(torch.full((1, 2**19), value), torch.zeros(1, dtype=torch.int32), torch.ones(1, 1))


@pytest.mark.parametrize("keep", [lambda t: t, lambda t: t[0, 5:], torch.Tensor.untyped_storage, torch.Tensor.numpy])
def test_a_block_is_reused_only_when_nothing_refers_to_it(keep):
    first = large(1.0)
    address, kept = first.data_ptr(), keep(first)
    del first
    second = large(2.0)
    assert second.data_ptr() != address
    del kept
    assert large(3.0).data_ptr() == address
    assert second.eq(2).all()


def test_results_behave_as_other_tensors(tmp_path):
    result = large(1.0)
    torch.save(result, tmp_path / "result.pt")
    assert torch.equal(torch.load(tmp_path / "result.pt", weights_only=True), copy.deepcopy(result))
    assert result.data_ptr() % 64 == result.storage_offset() == 0
    assert result.untyped_storage().nbytes() == result.nbytes
    assert result.share_memory_().eq(1).all()


def held(pool):
    return sum(map(len, pool.idle.values())) / MIB


def test_idle_memory_is_capped():
    pool = Pool(5 * MIB)
    blocks = [pool.take(2 * MIB) for _ in range(6)]
    blocks.clear()
    assert (pool.in_use, round(held(pool))) == (0, 4)


def test_changing_sizes_do_not_pile_up():
    pool = Pool(200 * MIB)
    for size in range(2, 40):
        pool.take(size * MIB)
    assert held(pool) <= 41 + 200 / 4


def test_shapes_that_take_turns_keep_their_blocks():
    pool = Pool(200 * MIB)
    for size in [8, 4, 20] * 3:
        pool.take(size * MIB)
    assert pool.made == 3


def test_the_pool_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("MHC_POOL_MB", "0")
    assert large(1.0).untyped_storage().resizable()
    assert memory.pool().made == 0


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("MHC_POOL_MB", "2GB")
    with pytest.raises(UsageError, match=r"MHC_POOL_MB.*'2GB'"):
        large(1.0)
