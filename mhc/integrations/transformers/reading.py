"""A pretrained model on the meta device, whose weights are read later, and only where they are wanted.

`from_pretrained` itself renames, fuses, ties and dequantises them. It is given lazy tensors in place of the files.
"""

import copy
import functools
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mhc import lazy
from mhc.errors import UsageError
from mhc.integrations.transformers import private, upcycled, versions

DEQUANTISED = ("fp8", "mxfp4")  # the methods that transformers can undo without their own kernels


def open_pretrained(name: str) -> Any:
    """What `from_pretrained(name, dtype=torch.float32)` gives, with parameters from `lazy.on_meta`.

    Files that are not safetensors, and a family that changes its weights in place as it loads, are read at once.
    """
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    quantised = _ask_to_dequantise(name, config)
    options = {"config": config, "dtype": torch.float32, "trust_remote_code": False, "use_kernels": False}
    model, stored = None, config.dtype or config.get_text_config().dtype
    if files := _safetensors(name, config):
        tensors = {key: tensor for file in files for key, tensor in _open(file).items()}
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        inner = config.get_text_config() if model_class.config_class is type(config.get_text_config()) else config
        if quantised:
            inner.quantization_config = config.quantization_config
        try:
            with _without_progress_bar():
                given = {"config": inner, "state_dict": tensors, "generation_config": _generation_config(name)}
                model = model_class.from_pretrained(None, **options | given)
        except RuntimeError as error:  # transformers may have wrapped it. A faulty checkpoint fails again below.
            print(f"mhc: {name} is loaded whole, not by parts: {str(error).splitlines()[0]}", file=sys.stderr)
    if model is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    for part in (model.config, model.config.get_text_config()):
        vars(part).pop("quantization_config", None)
    vars(model).pop("hf_quantizer", None)
    model.name_or_path = model.config.name_or_path = name
    take_over(model, {name: _as_lazy(tensor, stored) for name, tensor in model.state_dict().items()})
    for weight in model.parameters() if quantised else ():
        if isinstance(source := lazy.source_of(weight), lazy.Lazy) and source.stored_dtype is None:
            source.stored_dtype = torch.bfloat16  # It was dequantised, for which transformers uses bf16 too.
    return model


def take_over(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Make `weights` the model's, under all of each one's names. Lazy parameters stay unread, on the meta device."""
    made: dict[int, Tensor] = {}
    held = model.state_dict(keep_vars=True)
    for name, old in held.items():
        if name in weights and id(old) not in made:
            new = weights[name].to(old.dtype)
            if not isinstance(old, nn.Parameter):
                made[id(old)] = lazy.read(new).contiguous()
            elif isinstance(new, lazy.Lazy):
                made[id(old)] = lazy.on_meta(new.detach(), old.requires_grad)
            else:
                made[id(old)] = nn.Parameter(new.detach(), old.requires_grad)
    model.load_state_dict({name: made[id(old)] for name, old in held.items() if id(old) in made}, assign=True)


def compute_buffers(model: Any) -> None:
    """Give a model that was built on the meta device the buffers that no file holds, such as rotary frequencies.

    Call this before it has any weight, since the family's initialisers are what computes them.
    """
    stored = model.state_dict()
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name not in stored and buffer.is_meta:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def upcycle(model: Any, **keywords: Any) -> None:
    """`upcycle_model` for a model whose weights are all unread. Each MoE is made from its MLP when it is read."""
    mlps = {name: module for name, module in model.named_modules() if name.endswith(".mlp")}
    upcycled.upcycle_model(model, **keywords)  # On the meta device, it changes only the shapes.
    config, entry = model.config, getattr(model.config, upcycled.CONFIG_KEY)[-1]

    @functools.lru_cache(maxsize=1)
    def made(name: str) -> dict[str, Tensor]:
        index = int(name.split(".")[-2])
        sources = lazy.sources(mlps[name])
        values = {id(weight): nn.Parameter(lazy.read(sources[key])) for key, weight in mlps[name].named_parameters()}
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(index)
            return upcycled.moe_for(copy.deepcopy(mlps[name], values), config, index, entry, weights=True).state_dict()

    for name, mlp in mlps.items():
        if (moe := model.get_submodule(name)) is not mlp:
            made(name)  # What is wrong with the MLP should show now.
            reader = functools.partial(lambda name, key, block: made(name)[key][block].clone(), name)
            state = moe.state_dict().items()
            take_over(moe, {key: lazy.Lazy(t.shape, t.dtype, functools.partial(reader, key)) for key, t in state})
            private.mark_initialised(moe)


def in_stock_files(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`weights` under the keys, and in the shapes, that `save_pretrained` would write. Lazy ones stay unread."""
    return versions.find("core_model_loading", "revert_weight_conversion")(model, dict(weights))


def _as_lazy(tensor: Tensor, stored: torch.dtype | None) -> Tensor:
    """A tensor that has been read is held in the checkpoint's dtype, if that loses nothing."""
    if isinstance(tensor, lazy.Lazy) or not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(stored)
    values = narrow if torch.equal(narrow.to(tensor.dtype), tensor) else tensor
    return lazy.Lazy(values.shape, values.dtype, lambda block: values[block].clone()).to(tensor.dtype)


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _ask_to_dequantise(name: str, config: Any) -> bool:
    settings = getattr(config, "quantization_config", None)
    if not (settings := settings or getattr(config.get_text_config(), "quantization_config", None)):
        return False
    if (method := settings.get("quant_method")) not in DEQUANTISED:
        raise UsageError(
            f"model.name={name} is quantised with {method}, and only {' and '.join(DEQUANTISED)} can be dequantised "
            "for training: name the model that it was made from"
        )
    config.quantization_config = settings | {"dequantize": True}
    return True


def _safetensors(name: str, config: Any) -> list[str]:
    """The model's files, downloaded if need be; none unless they are safetensors under the usual names."""
    if getattr(config, "extra_files", None) or getattr(config, "transformers_weights", None):
        return []
    if single := private.file_if_present(name, "model.safetensors"):
        return [single]
    if not (index := private.file_if_present(name, "model.safetensors.index.json")):
        return []
    shards = sorted(set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()))
    return versions.find("utils.hub", "cached_files")(name, shards)


def _generation_config(name: str) -> Any:
    if private.file_if_present(name, "generation_config.json"):
        return transformers.GenerationConfig.from_pretrained(name)
    return private.generation_config_from_model_config(name)


def _open(file: str) -> dict[str, Tensor]:
    try:
        with safe_open(file, "pt") as opened:
            tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118 (it is no mapping)
    except SafetensorError as error:
        raise UsageError(f"{file} is damaged ({error}): download or save it again") from error
    return {key: lazy.Lazy(t.shape, t.dtype, functools.partial(_read, file, key)) for key, t in tensors.items()}


def _read(file: str, key: str, block: lazy.Block) -> Tensor:
    """The file is mapped anew each time, since the pages of a lasting map would count as this process's memory."""
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)[block].clone()
