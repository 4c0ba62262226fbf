"""Lazy tensors give what the same ops give on real ones, and read no more than they must."""

import pytest
import torch
from torch import nn

from mhc import lazy

BLOCKWISE = {
    "fused experts": lambda a, b: torch.cat([torch.stack([a[0:1].squeeze(0), b[1:2].squeeze(0)]), b[:2]], -2),
    "chunks": lambda a, b: a.chunk(2, -1)[1].contiguous().double(),
    "uneven split": lambda a, b: b.split([1, 5], 1)[1].unsqueeze(0),
    "transposes": lambda a, b: a.permute(1, 2, 0).transpose(0, 1)[1:, -4:-1],
}
WHOLE = {
    "arithmetic": lambda a, b: a * b + torch.ones(8),
    "reshape": lambda a, b: a.transpose(0, 1).reshape(6, 4, 2, 4).flip(1),
    "steps": lambda a, b: a[:, ::2].unbind(0)[1],
}


def counted(values, counts):
    def reader(block):
        counts.append(values[block].numel())
        return values[block].clone()

    return lazy.Lazy(values.shape, values.dtype, reader)


@pytest.mark.parametrize("name", [*BLOCKWISE, *WHOLE])
def test_a_block_is_that_of_the_real_result(name):
    real, counts, function = torch.randn(2, 4, 6, 8), [], (BLOCKWISE | WHOLE)[name]
    expected, result = function(*real), function(*(counted(values, counts) for values in real))
    assert counts == []
    block = tuple(slice(size // 3, size) for size in expected.shape)
    torch.testing.assert_close(lazy.read(result, block), expected[block], rtol=0, atol=0)
    assert name in WHOLE or sum(counts) == expected[block].numel()
    assert torch.equal(result, expected)
    assert not torch.equal(result, expected + 1)


def test_a_write_is_refused_and_a_later_change_to_an_operand_is_not_seen():
    tensor, other = counted(torch.ones(3), []), torch.ones(3)
    with pytest.raises(lazy.ChangedInPlaceError):
        tensor.mul_(2)
    total = tensor + other
    assert other.copy_(total).tolist() == lazy.read(total).tolist() == [2, 2, 2]


def test_reading_a_model_keeps_its_ties_and_the_dtype_that_was_asked_for():
    model, values = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(2, 3)), torch.randn(3, 2).bfloat16()
    model[0].weight = model[1].weight = lazy.on_meta(counted(values, []).float(), requires_grad=True)
    assert lazy.source_of(model[0].weight).stored_dtype == torch.bfloat16
    lazy.read_all(model)
    assert model[0].weight is model[1].weight
    torch.testing.assert_close(model[0].weight, values.float())
    assert lazy.source_of(model[0].weight) is None
