"""CUDA graphs on the CPU: a capture notes ops and kernels with their tensors, and a replay runs those and no Python.

As on a GPU, a capture changes no tensor, what it returns holds no values yet, and reading a number is an error.
"""

import math
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from mhc import backends, private


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _compact(tensor):
    """Without the repeats of its broadcast axes."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _spoil(tensor):
    _compact(tensor).fill_(math.nan if tensor.is_floating_point() else 1)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, {}
        self.replays = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "mhc" and backends.requested() == "triton":  # Other back ends' kernels cannot be seen.
            rest = [argument.default_value for argument in op._schema.arguments[len(args) :]]
            with self:
                return torch._library.custom_ops.OPDEFS[op.name()]._init_fn(*args, *rest, **kwargs)
        # The CPU's branches check their arguments, which reads flags that decide nothing.
        if op is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.bool:
            raise RuntimeError("operation not permitted when stream is capturing")
        return self.note(op, args, kwargs, moves_no_data=torch.Tag.inplace_view in op.tags)

    def note(self, function, args, kwargs, moves_no_data=False):
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        storages = {tensor.untyped_storage() for tensor in _tensors(given)}
        self.before |= {old: old.clone() for old in storages - self.made.keys() - self.before.keys()}
        result = function(*args, **kwargs)
        new = [(i, t.detach()) for i, t in enumerate(_tensors(result)) if t.untyped_storage() not in storages]
        self.made |= {tensor.untyped_storage(): tensor for _, tensor in new}
        if not moves_no_data:
            self.calls.append((function, *given, new))
        return result

    def end(self):
        for storage, values in self.before.items():
            storage.copy_(values)
        for tensor in self.made.values():
            _spoil(tensor)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, new in self.calls:
                results = _tensors(function(*args, **kwargs))
                for index, fixed in new:
                    _compact(fixed).copy_(_compact(results[index]))


def pretend_graphs(patch):
    """Put these in the place of torch.cuda's. Returns a list that gets each graph."""
    graphs, stream = [], SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        def noted(*args, **kwargs):
            with _disable_current_modes():
                graph.note(run, args, kwargs)

        graphs.append(graph)
        with patch.context() as within:
            within.setattr(private, "unseen_by_modes", nullcontext)  # Nothing is hidden from a stream.
            within.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            if triton.knobs.runtime.interpret:
                run = triton.runtime.interpreter.InterpretedFunction.run
                within.setattr(triton.runtime.interpreter.InterpretedFunction, "run", noted)
            with graph:
                yield
        graph.end()

    patch.setattr(private, "intercepted", lambda _: True)  # Eager steps then round as those that are noted do.
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph", capture)
    patch.setattr(torch.cuda, "Stream", lambda: stream)
    patch.setattr(torch.cuda, "current_stream", lambda: stream)
    patch.setattr(torch.cuda, "stream", nullcontext)
    return graphs
