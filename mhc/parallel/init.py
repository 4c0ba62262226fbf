"""Initial weights that are the same on any layout, of which a rank draws only its own part.

A model's constructor runs as it is written, but what it does to a whole new tensor is only noted. Later the notes are
replayed on the chunks that a rank needs, each with a generator seeded by (seed, the tensor's name, chunk).
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from mhc import lazy, private
from mhc.errors import UsageError
from mhc.parallel.gradients import local_part

Model = TypeVar("Model", bound=nn.Module)
CHUNK = 2**16  # elements. It is part of what a seed means.

aten = torch.ops.aten
RANDOM = (aten.normal_.default, aten.uniform_.default)
CONSTANT = (aten.zero_.default, aten.fill_.Scalar)
FACTORIES = {aten.randn.default: RANDOM[0], aten.rand.default: RANDOM[1], aten.zeros.default: CONSTANT[0]}


def build_seeded(build: Callable[[], Model], seed: int) -> Model:
    """`build()` on the CPU, with the weights that `initialize` gives for this seed on any layout."""
    model, recipes = _record(build, seed)
    for storage in list(recipes.pending):
        recipes.materialize(storage)
    return model


@torch.no_grad()
def initialize(model: nn.Module, build: Callable[[], nn.Module], seed: int) -> None:
    """Fill `model`, sharded or not and after `to_empty`, as `build()` initialises the whole of it.

    A seed gives the same weights on any layout, but not those of `torch.manual_seed(seed); build()`. A rank draws and
    stores only its part of each weight. The exception is a weight whose initialisation reads it or writes part of it,
    as `orthogonal_` and `trunc_normal_` do: every rank holds that one whole until this returns.
    """
    built, recipes = _record(build, seed)
    sources = _tensors(built)
    for name, target in _tensors(model).items():
        if (source := sources.get(name)) is None or source.shape != target.shape:
            raise UsageError(f"build() gives a model without the {name} {list(target.shape)} of the one to initialise")
        if (recipe := recipes.of(source)) is not None:
            local_part(target).copy_(recipe.values(source.shape, local_slices(target)))
        else:
            recipes.materialize_all(source)
            local_part(target).copy_(source[local_slices(target)])


@torch.no_grad()
def read_parts(model: nn.Module, sources: Mapping[str, Tensor]) -> None:
    """Fill `model`, sharded or not and after `to_empty`, from whole tensors. Of a lazy one, only its part is read."""
    for target, name in {tensor: name for name, tensor in _tensors(model).items()}.items():
        local_part(target).copy_(lazy.read(sources[name], local_slices(target)))


def local_slices(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def _record(build: Callable[[], Model], seed: int) -> tuple[Model, "_Recipes"]:
    """A tensor that has a recipe was never written to, so it takes addresses but no memory."""
    recipes, deterministic = _Recipes(), torch.utils.deterministic
    torch.manual_seed(seed)
    with ExitStack() as stack, torch.device("cpu"), _DirectReads(recipes), recipes:
        stack.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        model = build()
    for name, tensor in _tensors(model).items():
        if (recipe := recipes.of(tensor)) is not None:
            recipe.fill.name = recipe.fill.name or name
    return model, recipes


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {private.unwrapped_name(name): tensor for name, tensor in named}


@dataclass
class _Fill:
    """An op that overwrites a tensor. The tensor's copies share it, and so its `name`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    seed: int
    name: str = ""

    def chunk(self, index: int, size: int) -> Tensor:
        options = self.kwargs
        if self.op in RANDOM:
            # What is read before the model exists has no name. Every rank reads it, so the global generator serves.
            self.name = self.name or str(torch.randint(2**62, (), device="cpu").item())
            digest = hashlib.blake2b(f"{self.seed} {self.name} {index}".encode(), digest_size=7).digest()
            options = options | {"generator": torch.Generator().manual_seed(int.from_bytes(digest))}
        return self.op(torch.empty(size, dtype=self.dtype, device="cpu"), *self.args, **options)


@dataclass(frozen=True)
class _Recipe:
    """How to compute a tensor's values: a fill, and then elementwise ops that end in `dtype`."""

    fill: _Fill
    dtype: torch.dtype
    steps: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...] = ()

    def values(self, shape: torch.Size, part: tuple[slice, ...]) -> Tensor:
        """`part` of the tensor."""
        out = torch.empty([axis.stop - axis.start for axis in part], dtype=self.dtype, device="cpu")
        if out.numel():
            self.write(out.view(-1), _runs(shape, part), shape.numel())
        return out

    def write(self, out: Tensor, runs: Iterator[range], total: int) -> None:
        """Put these runs of the flat tensor, which has `total` elements, end to end into `out`."""

        @lru_cache(maxsize=1)
        def chunk(index: int) -> Tensor:
            values = self.fill.chunk(index, min(CHUNK, total - index * CHUNK))
            for op, args, kwargs in self.steps:
                values = op(values, *args, **kwargs)
            return values

        done = 0
        for run in runs:
            for first in range(run.start // CHUNK * CHUNK, run.stop, CHUNK):
                values = chunk(first // CHUNK)[max(run.start - first, 0) : run.stop - first]
                out[done : done + len(values)] = values
                done += len(values)


def _runs(shape: torch.Size, part: tuple[slice, ...]) -> Iterator[range]:
    """The runs of consecutive elements that `part` covers in the flat tensor."""
    cut = max((axis for axis, size in enumerate(shape) if part[axis] != slice(0, size)), default=0)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for outer in itertools.product(*(range(axis.start, axis.stop) for axis in part[:cut])):
        start = sum(index * stride for index, stride in zip(outer, strides, strict=False))
        yield range(start + part[cut].start * strides[cut], start + part[cut].stop * strides[cut])


class _Recipes(private.TorchDispatchMode):
    """Notes fills and elementwise ops in place of running them. Any other op first gets its tensors' values."""

    def __init__(self) -> None:
        super().__init__()
        self.pending: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()

    def of(self, tensor: Any) -> _Recipe | None:
        recipe = self.pending.get(tensor.untyped_storage()) if _fills_storage(tensor) else None
        return recipe if recipe is not None and recipe.dtype == tensor.dtype else None

    def materialize(self, storage: torch.UntypedStorage) -> None:
        if (recipe := self.pending.pop(storage, None)) is not None:
            flat = torch.empty(0, dtype=recipe.dtype, device="cpu").set_(storage)
            recipe.write(flat, iter([range(len(flat))]), len(flat))

    def materialize_all(self, tree: Any) -> None:
        private.map_tensors(lambda tensor: _is_plain(tensor) and self.materialize(tensor.untyped_storage()), tree)  # type: ignore[arg-type,func-returns-value,return-value]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in FACTORIES and _fills_storage(new := torch.empty(*args, **kwargs)):
            op, args, kwargs = FACTORIES[op], (new,), {}
        first: Any = args[0] if args else None
        rest = tuple(args[1:])
        alone = not any(isinstance(value, Tensor | torch.Generator) for value in (*rest, *kwargs.values()))
        if alone and op in (*RANDOM, *CONSTANT) and _fills_storage(first):
            op(first.new_empty(0), *rest, **kwargs)  # Bad arguments should fail here.
            fill = _Fill(op, rest, kwargs, first.dtype, torch.initial_seed())
            self.pending[first.untyped_storage()] = _Recipe(fill, first.dtype)
            return first
        if alone and _is_elementwise(op) and (recipe := self.of(first)) is not None:
            sample = first.new_ones(1)
            if _is_plain(result := op(sample, *rest, **kwargs)):
                out = first if result is sample else result.new_empty(first.shape)
                steps = (*recipe.steps, (op, rest, kwargs))
                self.pending[out.untyped_storage()] = replace(recipe, dtype=out.dtype, steps=steps)
                return out
        if not op.is_view:
            self.materialize_all((args, kwargs))
        return op(*args, **kwargs)


class _DirectReads(TorchFunctionMode):
    """These methods reach a tensor's memory without an op."""

    METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.apply_, Tensor.__reduce_ex__)

    def __init__(self, recipes: _Recipes) -> None:
        super().__init__()
        self.recipes = recipes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.METHODS:
            with private.unseen_by_modes():
                self.recipes.materialize_all(args)
        return function(*args, **kwargs or {})


def _is_elementwise(op: Any) -> bool:
    pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return pointwise or op.overloadpacket.__name__ == "_to_copy"


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def _fills_storage(tensor: Any) -> bool:
    whole = _is_plain(tensor) and tensor.ndim > 0 and tensor.is_contiguous()
    return whole and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()
