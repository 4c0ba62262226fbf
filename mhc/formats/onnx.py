"""A Transformer as `model.onnx`: ids [batch, length] -> logits [batch, length, vocab], in standard operators."""

import copy
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc.backends import use_backend
from mhc.errors import UsageError, require
from mhc.models import Transformer
from mhc.nn.parts import targets

MODEL_FILE = "model.onnx"
OPSET = 20
# Protobuf holds at most 2 GiB, so larger weights go to a file beside the graph.
MOST_INLINE_BYTES = 2**30


def write_onnx(folder: Path, model: Transformer, weights: Mapping[str, Tensor]) -> float:
    """Write `model`, with these weights, into an existing folder. Return the `logit_gap` of what was written.

    The graph computes in fp32, as ONNX Runtime has few bf16 kernels. Weights in bf16 are stored so, and cast.
    """
    require("onnxruntime", "onnx")
    wide = copy.deepcopy(model).cpu().float().eval()
    wide.load_state_dict(weights)
    if (dtype := wide.config["stream_dtype"]) not in (None, "float32"):
        warnings.warn(f"the model has stream_dtype={dtype}, but its ONNX graph keeps the streams in fp32", stacklevel=2)
        wide.config["stream_dtype"] = None
    try:
        program = trace(wide, {"ids": torch.zeros(2, 3, dtype=torch.int64)}, "logits", free_axes=("batch", "length"))
    except Exception as error:  # The tracer and the exporter have many kinds.
        if not (named := sorted(set(targets(model.config)))):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{', '.join(named)} cannot be traced for ONNX ({reason}): export as safetensors") from error
    _store_in_bf16(program.model.graph, [name for name, tensor in weights.items() if tensor.dtype == torch.bfloat16])
    large = sum(tensor.nbytes for tensor in weights.values()) > MOST_INLINE_BYTES
    program.save(folder / MODEL_FILE, external_data=large)
    return logit_gap(folder / MODEL_FILE, wide)


@torch.no_grad()
def trace(module: nn.Module, inputs: Mapping[str, Tensor], output: str, free_axes: Sequence[str]) -> Any:
    """An fp32 module of mhc's layers as an `ONNXProgram`. `free_axes` names the leading axes of every input."""
    optimizer, ir = require("onnxscript.optimizer", "onnx"), require("onnx_ir.passes.common", "onnx")
    from mhc.formats.onnx_ops import TRANSLATIONS, decomposed

    free = {axis: torch.export.Dim(name) for axis, name in enumerate(free_axes)}
    shapes, arguments = (free,) * len(inputs), tuple(inputs.values())
    with _quiet_exporter():
        with decomposed(module):
            exported = torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)
        program = torch.onnx.export(
            exported,
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=shapes,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    names = module.state_dict().keys()

    def should_fold(node: Any) -> bool | None:
        """Weights keep their names and shapes; an engine folds them when it loads."""
        return False if any(value is not None and value.name in names for value in node.inputs) else None

    optimizer.fold_constants(program.model, should_fold=should_fold)
    ir.RemoveUnusedNodesPass()(program.model)
    ir.ClearMetadataAndDocStringPass()(program.model)  # Stack traces, with this machine's paths.
    return program


@torch.no_grad()
def logit_gap(path: Path, model: Transformer) -> float:
    """The largest difference between ONNX Runtime's logits and the model's, on fixed random ids."""
    ids = torch.randint(model.config["vocab_size"], (4, 64), generator=torch.Generator().manual_seed(0))
    session = require("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"ids": ids.numpy()})
    with use_backend("portable"):  # One small batch is not worth building kernels for.
        return float(f"{(torch.from_numpy(logits) - model(ids)).abs().max():.2g}")


def _store_in_bf16(graph: Any, names: Collection[str]) -> None:
    ir = require("onnx_ir", "onnx")
    for name in graph.initializers.keys() & names:
        weight = graph.initializers[name]
        cast = ir.node("Cast", [weight], {"to": ir.DataType.FLOAT})
        cast.outputs[0].name = f"{name}.fp32"
        for node, index in weight.uses():
            if node is not cast:
                node.replace_input_with(index, cast.outputs[0])
        graph.insert_before(graph[0], cast)
        weight.const_value = ir.tensor(weight.const_value.raw.bfloat16(), name=name)
        weight.dtype = ir.DataType.BFLOAT16


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of its own deprecated calls, which no user can act on."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.disabled = disabled
