"""Each op's sample from `mhc.backends.samples`, on a back end and on the portable path in float64."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc import private
from mhc.backends import choice, portable, samples
from mhc.backends.interface import HALF, MODEL_OPS, Bins, Call
from mhc.doctor.errors import judge, limit, row_errors, whole_error
from mhc.doctor.sizes import STREAMS, Size


def calls(size: Size, every_form: bool = True) -> dict[str, Call]:
    """A call of this size for each op, by name. The reference model's ops count only where they have a kernel."""
    usual = Call("", size.device, size.dtype, size.tokens, size.dim, STREAMS, top_k=size.top_k, experts=size.experts)
    usual = usual._replace(out_dim=2 * size.hidden, bins=Bins(size.experts, 0, size.experts))
    return {
        " ".join([op, *(f"{field}={value}".replace("torch.", "") for field, value in form.items())]): (
            usual._replace(op=op, **form)
        )
        for op, forms in samples.forms().items()
        if op not in MODEL_OPS or (size.device.type in choice.BY_DEVICE and choice.offers("auto", size.device, op))
        for form in (forms if every_form else forms[:1])
    }


def check(call: Call) -> str:
    """On the back end that a user's call would get."""
    return judge(*largest_error(choice.choose(choice.requested(), call), call), limit_of(call))


def limit_of(call: Call) -> float:
    return limit(call.dtype, call.branch_dtype, quant=call.quant)


def largest_error(backend: ModuleType, call: Call) -> tuple[float, str]:
    """The largest relative error among the results, and where it is. Indices must be equal."""
    run, errors, sums = samples.trial(call), [(0.0, "")], []
    expected = run(_InFloat64(Size(*call[1:5]).wide_device))
    for index, (got, want) in enumerate(zip(run(backend), expected, strict=True)):
        if got is None or want is None:
            errors.append((0.0 if got is want else math.inf, f"result {index}"))
        elif want.dtype == torch.int32:
            errors.append((0.0 if torch.equal(got.cpu(), want.cpu()) else math.inf, f"result {index}"))
        elif want.ndim == 0:
            errors.append((whole_error(got, want), f"result {index}"))
        elif want.ndim == 1 and len(want) < call.tokens and got.shape == want.shape:
            sums.append((got, want))
        else:
            error, row = row_errors(got, want).max(0)
            errors.append((error.item(), f"result {index}, in row {int(row)},"))
    if sums:  # A bias's or a scale's few gradients are sums over all tokens, and may cancel. They are judged together.
        errors.append((whole_error(*map(torch.cat, zip(*sums, strict=True))), "a sum over the tokens"))
    return max(errors)


class _InFloat64(ModuleType):
    """The portable back end, which is given each function's arguments in float64 on this device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__("float64")
        self.device = device

    def __getattr__(self, name: str) -> Any:
        found = getattr(portable, name)
        return functools.partial(self._call, found) if callable(found) else found

    def _call(self, function: Any, *args: Any, **keywords: Any) -> Any:
        args, keywords = private.map_tensors(self._widened, (args, keywords))
        return function(*(_wider(arg) if isinstance(arg, torch.dtype) else arg for arg in args), **keywords)

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).to(_wider(tensor.dtype))


def _wider(dtype: torch.dtype) -> torch.dtype:
    """Quantised values stay as they are."""
    return torch.float64 if dtype in (*HALF, torch.float32) else dtype
