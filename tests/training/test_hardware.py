import pytest
import torch

from mhc.formats.checkpoint import read_checkpoint
from mhc.training.hardware import peak_flops
from tests.training import jobs


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", 989),
        ("NVIDIA H200", "bf16-mixed", 989),  # The same chip, with other memory.
        ("NVIDIA H200", "32-true", 67),
        ("NVIDIA H200 NVL", "16-mixed", 835),
    ],
)
def test_a_gpu_s_peak_is_that_of_dense_matmuls(monkeypatch, recwarn, name, precision, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_flops(torch.device("cuda"), precision) == pytest.approx(tflops * 1e12, rel=1e-3)
    assert not recwarn


@pytest.mark.parametrize("preset", ["experiment=gpu", "experiment=npu", "model=gpu", "model=paper-27b"])
def test_presets_for_accelerators_have_bf16_streams(preset):
    assert jobs.composed(preset, "data.path=corpus.txt")["model"]["stream_dtype"] == "bfloat16"


def test_a_gpu_preset_s_run_with_fp32_streams_resumes_under_that_preset(tmp_path, capsys):
    run, keys = tmp_path / "run", {"words": ("model=gpu",), "resume": "auto", "model__top_k": 2}
    jobs.job(run, model__stream_dtype=None, trainer__max_steps=1, **keys)
    assert jobs.job(run, trainer__max_steps=2, **keys)["step"] == 2
    assert "model.stream_dtype was None and is now bfloat16" in capsys.readouterr().out
    assert read_checkpoint(run).header["model_config"]["stream_dtype"] == "bfloat16"
