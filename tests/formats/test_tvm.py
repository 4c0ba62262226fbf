"""Both directions against TVM itself. It is 300 MB and in no extra:

pip install --no-deps --target /tmp/tvm apache-tvm apache-tvm-ffi
PYTHONPATH=/tmp/tvm pytest -m slow tests/formats/test_tvm.py
"""

import json

import pytest
import torch

import mhc
from mhc.data import load_tokenizer
from mhc.formats.export import export_model
from mhc.formats.tensor_cache import read_tensor_cache, write_tensor_cache
from tests.formats.samples import assert_identical, assorted, bits, scrambled

pytestmark = pytest.mark.slow


@pytest.fixture
def tvm():
    pytest.importorskip("tvm.contrib.tvmjs")
    return pytest.importorskip("tvm")


def as_numpy(tensor):
    import ml_dtypes
    import numpy as np

    name = str(tensor.dtype).removeprefix("torch.")
    return np.frombuffer(bits(tensor), getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def assert_tvm_holds(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (f"torch.{found[name].dtype}", tuple(found[name].shape)) == (str(tensor.dtype), tensor.shape), name
        assert found[name].numpy().tobytes() == bits(tensor), name


def load_in_cpp(tvm, folder, names):
    function = tvm.get_global_func
    function("vm.builtin.tensor_cache.clear")()
    function("vm.builtin.tensor_cache.load")(str(folder), tvm.cpu().dlpack_device_type(), 0)
    return {name: function("vm.builtin.tensor_cache.get")(name) for name in names}


@pytest.mark.parametrize("encoded", [False, True])
def test_tvm_reads_ours(tvm, tmp_path, encoded):
    tensors = assorted()
    write_tensor_cache(tmp_path, tensors, shard_bytes=64, encoded=["fp32", "bf16", "int64"] if encoded else [])
    if encoded:
        tensors["fp32"] = tensors["fp32"].bfloat16().float()
    assert_tvm_holds(tvm.contrib.tvmjs.load_tensor_cache(str(tmp_path), tvm.cpu())[0], tensors)
    assert_tvm_holds(load_in_cpp(tvm, tmp_path, tensors), tensors)


@pytest.mark.parametrize("encoding", ["raw", "f32-to-bf16"])
def test_we_read_tvms(tvm, tmp_path, encoding):
    tensors = assorted()
    arrays = {name: as_numpy(tensor) for name, tensor in tensors.items()}
    tvm.contrib.tvmjs.dump_tensor_cache(arrays, str(tmp_path), encoding, shard_cap_mb=0.1)
    assert len(json.loads((tmp_path / "tensor-cache.json").read_text())["records"]) > 1
    if encoding != "raw":
        tensors |= {name: tensors[name].bfloat16().float() for name in ("fp32", "scalar")}
    assert_identical(read_tensor_cache(tmp_path), tensors)


def test_we_round_as_tvm_does(tvm, tmp_path):
    upper, lower = torch.arange(-(2**15), 2**15) << 16, torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (upper[:, None] | lower).int().view(torch.float32)
    values = values[~values.isnan()]
    write_tensor_cache(tmp_path, {"x": values}, encoded=["x"])
    tvm.contrib.tvmjs.dump_tensor_cache({"x": values.numpy()}, str(tmp_path / "tvm"), "f32-to-bf16")
    assert (tmp_path / "params_shard_0.bin").read_bytes() == (tmp_path / "tvm/params_shard_0.bin").read_bytes()


def test_a_bf16_model_passes_through_tvm(tvm, tmp_path):
    model = scrambled(hash_layers=1)
    export_model(model, load_tokenizer("bytes"), tmp_path, format="tensor-cache", dtype="bf16", shard_bytes=4096)
    held, _ = tvm.contrib.tvmjs.load_tensor_cache(str(tmp_path), tvm.cpu())
    for file in [tmp_path / "tensor-cache.json", *tmp_path.glob("*.bin")]:
        file.unlink()
    tvm.contrib.tvmjs.dump_tensor_cache(held, str(tmp_path), "raw")
    assert_identical(mhc.load_model(tmp_path).state_dict(), model.bfloat16().state_dict())
