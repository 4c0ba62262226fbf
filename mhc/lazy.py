"""Tensors that stay on the disk until a block of them is wanted, and models on the meta device that know theirs.

Code that renames, fuses or splits weights runs on a `Lazy` as on any tensor, but its ops are only noted. A block is
traced back through joins, slices, transposes and casts, so that only what it covers is read. Any other op needs the
whole of its inputs.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc import private

Block = tuple[slice, ...]  # with a start and a stop on each axis
Reader = Callable[[Block], Tensor]

aten = torch.ops.aten
COPIES = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)
RESHAPES = (aten.squeeze.dim, aten.unsqueeze.default, aten.view.default)


class ChangedInPlaceError(RuntimeError):
    """Something wrote to a `Lazy`, whose views would not follow."""


class Lazy(private.TensorWithoutStorage):
    """A CPU tensor whose values `reader` gives.

    Attributes:
        stored_dtype: The dtype of the values that it comes from, if they have only been moved or cast; else None.
    """

    reader: Reader
    stored_dtype: torch.dtype | None

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, reader: Reader) -> "Lazy":
        tensor = cls.blank(shape, dtype)
        tensor.reader, tensor.stored_dtype = reader, dtype
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if written := private.written_by(op, args, kwargs):
            if any(isinstance(tensor, Lazy) for tensor in written):
                raise ChangedInPlaceError(f"{op} changes a tensor that is still on the disk")
            return _run(op, args, kwargs)
        if op is aten.equal.default:
            return _equal(*args)
        try:
            options = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
            like = op(*private.map_tensors(_on_meta, args), **private.map_tensors(_on_meta, options))
        except (NotImplementedError, RuntimeError):  # Its result depends on the values.
            return _run(op, args, kwargs)
        return _noted(op, private.map_tensors(_snapshot, args), private.map_tensors(_snapshot, kwargs), like)


def read(tensor: Tensor, block: Block | None = None) -> Tensor:
    """The values in `block`, or all of them. Those of a plain tensor are not copied."""
    block = _whole(tensor) if block is None else block
    if not isinstance(tensor, Lazy):
        return tensor.detach()[block]
    if 0 in (sizes := [axis.stop - axis.start for axis in block]):
        return torch.empty(sizes, dtype=tensor.dtype, device="cpu")
    return tensor.reader(block)


def on_meta(source: Tensor, requires_grad: bool) -> nn.Parameter:
    """A parameter with no memory, which `read_all` or `sources` will find `source` for."""
    weight = nn.Parameter(_on_meta(source), requires_grad)
    vars(weight)["source"] = source
    return weight


def source_of(weight: Tensor) -> Tensor | None:
    return vars(weight).get("source")


def sources(model: nn.Module) -> dict[str, Tensor]:
    """The values, lazy or not, of every parameter and buffer. They outlast sharding and `to_empty`."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: vars(tensor).get("source", tensor.detach()) for name, tensor in named}


def read_all(model: nn.Module, wanted: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Give the parameters that `on_meta` made their values, in place."""
    for weight in model.parameters():
        if (source := source_of(weight)) is not None and wanted(weight):
            values = read(source).to(weight.dtype).contiguous()
            torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))


def _whole(tensor: Tensor) -> Block:
    return tuple(slice(0, size) for size in tensor.shape)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Lazy) else tensor.clone()


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    def values(tensor: Tensor) -> Tensor:
        return read(tensor).contiguous() if isinstance(tensor, Lazy) else tensor

    return op(*private.map_tensors(values, args), **private.map_tensors(values, kwargs))


def _equal(first: Tensor, second: Tensor, rows: int = 4096) -> bool:
    if first.shape != second.shape or not first.ndim:
        return first.shape == second.shape and torch.equal(read(first), read(second))
    blocks = ((slice(start, min(start + rows, len(first))), *_whole(first)[1:]) for start in range(0, len(first), rows))
    return all(torch.equal(read(first, block), read(second, block)) for block in blocks)


def _noted(op: Any, args: Any, kwargs: Any, like: Any) -> Any:
    """The result of `op`, with the shapes and dtypes of `like`."""
    first = args[0]
    if op in COPIES:
        stored = first.stored_dtype and min(first.stored_dtype, like.dtype, key=lambda dtype: dtype.itemsize)
        return _derived(like, lambda block: read(first, block).to(like.dtype), stored)
    if op in SPLITS:
        axis = (args[2] if args[2:] else 0) % first.ndim
        starts = itertools.accumulate((part.shape[axis] for part in like), initial=0)
        return [_narrowed(first, axis, start, part) for start, part in zip(starts, like, strict=False)]
    if op is aten.slice.Tensor and args[4:] in ((), (1,)) and args[1:]:
        start, _, _ = slice(args[2] if args[2:] else None, None).indices(first.shape[args[1]])
        return _narrowed(first, args[1] % first.ndim, start, like)
    if op is aten.cat.default and all(part.ndim == like.ndim for part in first):
        return _joined(first, (args[1] if args[1:] else 0) % like.ndim, like)
    if op is aten.stack.default:
        axis = (args[1] if args[1:] else 0) % like.ndim
        shape = [*like.shape[:axis], 1, *like.shape[axis + 1 :]]
        return _joined([_reshaped(part, shape) for part in first], axis, like)
    if op in TRANSPOSES:
        # Each axis is told by its size, in a tensor whose sizes count them.
        order = [size - 1 for size in op(torch.empty([*range(1, first.ndim + 1)], device="meta"), *args[1:]).shape]
        return _permuted(first, order, like)
    if op in RESHAPES and [size for size in first.shape if size != 1] == [size for size in like.shape if size != 1]:
        return _reshaped(first, like.shape)
    if isinstance(like, Tensor):
        return _derived(like, lambda block: _run(op, args, kwargs)[block])
    if isinstance(like, list | tuple) and all(isinstance(part, Tensor) for part in like):
        return type(like)(
            _derived(part, lambda block, index=index: _run(op, args, kwargs)[index][block])  # type: ignore[misc]
            for index, part in enumerate(like)
        )
    return like


def _derived(like: Tensor, reader: Reader, stored_dtype: torch.dtype | None = None) -> Lazy:
    tensor = Lazy(like.shape, like.dtype, reader)
    tensor.stored_dtype = stored_dtype
    return tensor


def _stored_dtype(tensor: Tensor) -> torch.dtype | None:
    return tensor.stored_dtype if isinstance(tensor, Lazy) else tensor.dtype


def _with_axis(block: Block, axis: int, start: int, stop: int) -> Block:
    return (*block[:axis], slice(start, stop), *block[axis + 1 :])


def _narrowed(tensor: Lazy, axis: int, start: int, like: Tensor) -> Lazy:
    def reader(block: Block) -> Tensor:
        return read(tensor, _with_axis(block, axis, start + block[axis].start, start + block[axis].stop))

    return _derived(like, reader, tensor.stored_dtype)


def _joined(parts: Sequence[Tensor], axis: int, like: Tensor) -> Lazy:
    def reader(block: Block) -> Tensor:
        out = torch.empty([each.stop - each.start for each in block], dtype=like.dtype, device="cpu")
        wanted, offset = block[axis], 0
        for part in parts:
            start, stop = max(wanted.start, offset), min(wanted.stop, offset + part.shape[axis])
            if start < stop:
                values = read(part, _with_axis(block, axis, start - offset, stop - offset))
                out.narrow(axis, start - wanted.start, stop - start).copy_(values)
            offset += part.shape[axis]
        return out

    stored = set(map(_stored_dtype, parts))
    return _derived(like, reader, stored.pop() if len(stored) == 1 else None)


def _permuted(tensor: Lazy, order: list[int], like: Tensor) -> Lazy:
    def reader(block: Block) -> Tensor:
        return read(tensor, tuple(block[order.index(axis)] for axis in range(len(order)))).permute(order)

    return _derived(like, reader, tensor.stored_dtype)


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Lazy:
    """With axes of size 1 added or dropped."""

    def reader(block: Block) -> Tensor:
        wide = (axis for axis, size in zip(block, shape, strict=True) if size != 1)
        values = read(tensor, tuple(slice(0, 1) if size == 1 else next(wide) for size in tensor.shape))
        return values.reshape([axis.stop - axis.start for axis in block])

    return _derived(torch.empty(shape, dtype=tensor.dtype, device="meta"), reader, _stored_dtype(tensor))
