"""Choosing tiles, with scripted timings in place of a GPU's."""

import json
from types import SimpleNamespace

import pytest
import torch

import mhc
from mhc.backends import selfcheck
from mhc.backends import triton as backend
from mhc.backends.interface import OPS, Bins, Call
from tests.compare import assert_near


@pytest.fixture
def gpu(device, tmp_path, monkeypatch):
    """`step()` runs SwiGLU as a new process would, and returns its tile's BT: 64, 128 or 256."""
    from mhc.backends.triton import activation, tuning

    gpu = SimpleNamespace(name="one", fastest=128, timings=0, launches=[], before=lambda settings: None)
    gpu.entry = lambda: next((tmp_path / "tiles").glob("swiglu-*.json"))
    launch, tunes = activation.launch, tuning._tunes

    def noted(kernel, grid, first, *args, **settings):
        gpu.launches.append((first, settings["BT"]))
        if not gpu.before(settings):
            launch(kernel, grid, first, *args, **settings)
        else:
            for result in args[:1] if kernel is activation.swiglu_kernel else filter(torch.is_tensor, args[3:6]):
                result.zero_()

    def seconds(work, device):
        gpu.timings += 1
        return 1.0 if gpu.launches[-1][1] == gpu.fastest else 2.0

    def step(rows=3):
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "_prepared", set())
        tuning._warn.cache_clear()
        gpu.timings, pre = 0, torch.randn(rows, 4, device=device)
        with mhc.use_backend("triton"):
            assert_near(mhc.ops.swiglu(pre), mhc.backends.portable.swiglu(pre, None))
        (size,) = (size for first, size in gpu.launches if first.data_ptr() == pre.data_ptr())  # launched on once
        gpu.launches.clear()
        return size

    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(activation, "launch", noted)
    monkeypatch.setattr(tuning, "ELEMENTS", 1)
    monkeypatch.setattr(tuning, "FEWEST_TOKENS", 30)
    monkeypatch.setattr(tuning, "_tunes", lambda device: tunes(torch.device("cuda")))
    monkeypatch.setattr(tuning, "_name", lambda device: gpu.name)
    monkeypatch.setattr(tuning, "_free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr(tuning, "_seconds", seconds)
    gpu.step = step
    return gpu


def test_the_fastest_is_kept_for_any_later_process_and_batch(gpu):
    state = torch.get_rng_state()
    assert (gpu.step(), gpu.timings) == (128, 6)
    after = torch.get_rng_state()
    gpu.fastest = 256
    torch.set_rng_state(state)
    assert (gpu.step(), gpu.timings) == (128, 0)
    assert torch.equal(torch.get_rng_state(), after)
    assert gpu.step(rows=300) == 128
    gpu.name = "another"
    assert gpu.step() == 256


@pytest.mark.parametrize("text", [b"", b'{"tile": {"BT": 1', b"\xff\x00", b"[1]", b'{"tile": {"BT": 7, "BD": 16}}'])
def test_a_damaged_entry_is_timed_again(gpu, text):
    gpu.step()
    gpu.entry().write_bytes(text)
    gpu.fastest = 256
    assert (gpu.step(), gpu.timings) == (256, 3)
    assert (gpu.step(), gpu.timings) == (256, 0)


def test_of_ranks_that_time_at_once_the_first_to_finish_decides(gpu):
    gpu.step()
    path, text = gpu.entry(), gpu.entry().read_text()
    path.unlink()
    gpu.fastest, gpu.before = 256, lambda settings: gpu.timings and path.write_text(text) and None
    assert (gpu.step(), gpu.timings) == (128, 3)
    assert json.loads(path.read_text())["tile"]["BT"] == 128


def test_a_tile_with_wrong_results_cannot_win(gpu):
    gpu.before = lambda settings: settings["BT"] == 128
    assert gpu.step() == 64


def test_a_tile_that_does_not_fit_is_left_out(gpu):
    import triton

    def before(settings):
        if settings["BT"] == 128:
            raise triton.OutOfResources(2, 1, "shared memory")

    gpu.fastest, gpu.before = 256, before
    assert gpu.step() == 256


def test_running_out_of_memory_settles_on_the_default(gpu):
    def before(settings):
        if len(gpu.launches[-1][0]) == 30:
            raise torch.OutOfMemoryError("no room")

    gpu.before = before
    with pytest.warns(RuntimeWarning, match="could not be tuned.*no room"):
        assert gpu.step() == 64
    gpu.before = lambda settings: None
    assert gpu.step() == 64


def test_without_a_cache_every_process_takes_the_default(gpu, tmp_path):
    (tmp_path / "tiles").touch()
    with pytest.warns(RuntimeWarning, match="cannot be kept"):
        assert gpu.step() == 64


def test_nothing_is_timed_or_tried_during_a_graph_capture(gpu, monkeypatch):
    monkeypatch.setattr(selfcheck, "capturing", lambda device: True)
    gpu.before = lambda settings: len(gpu.launches) > 1 and pytest.fail("more than the user's launch was captured")
    with pytest.warns(RuntimeWarning, match="during CUDA graph capture"):
        assert (gpu.step(), gpu.timings) == (64, 0)


def test_a_graph_capture_takes_the_stored_tile(gpu, monkeypatch):
    gpu.step()
    monkeypatch.setattr(selfcheck, "capturing", lambda device: True)
    assert (gpu.step(), gpu.timings) == (128, 0)


@pytest.mark.parametrize(("free", "tokens"), [(60 << 30, 8192), (2 << 30, 2048)])
def test_a_timing_fills_the_gpu_if_its_memory_allows(device, monkeypatch, free, tokens):
    """8,192 tokens are 1,024 programs of `write_project`: twice four for each of an H100's 132 multiprocessors."""
    from mhc.backends.triton import tuning

    monkeypatch.setattr(tuning, "_free_bytes", lambda device: free)
    assert tuning._large(Call("write_read", torch.device(device), torch.bfloat16, 7, 4096, 4)).tokens == tokens


def test_tuning_can_be_turned_off(gpu, monkeypatch):
    gpu.step()
    monkeypatch.setenv("MHC_TUNE", "0")
    assert (gpu.step(), gpu.timings) == (64, 0)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("place", "dtype"),
    [(2, torch.bfloat16), *(pytest.param(place, torch.float32, marks=pytest.mark.slow) for place in (1, 2))],
    ids=str,
)
def test_the_other_tiles_give_the_same_results(device, monkeypatch, op, place, dtype):
    from mhc.backends.triton import tuning

    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "choose", lambda key, tiles, run: tiles[min(place, len(tiles) - 1)])
    call = Call(op, torch.device(device), dtype, 9, 48, 4, iters=2, top_k=3, bins=Bins(5, 0, 5), experts=3, out_dim=272)
    call = call._replace(quant="int8") if op in ("dispatch", "quantized_mm") else call
    assert selfcheck.error(backend, selfcheck.trial(call)) < (1e-5 if dtype == torch.float32 else 4e-3)
