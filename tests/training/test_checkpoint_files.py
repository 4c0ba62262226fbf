"""What `load_model` makes of good, damaged and foreign checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch

import mhc
from mhc.errors import UsageError
from mhc.formats.checkpoint import StoredTensor
from tests.training import jobs


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for name in ("single", "sharded"):
        jobs.job(folder / name, trainer__max_steps=2, checkpoint__every=1, checkpoint__sharded=name == "sharded")
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "runs", symlinks=True))


@pytest.mark.parametrize("name", ["single", "sharded"])
@pytest.mark.parametrize("inside", ["", "checkpoints", "checkpoints/last.ckpt", "checkpoints/step-00000002.ckpt"])
def test_a_run_or_a_checkpoint_loads_in_eval_mode(trained, name, inside):
    random_state = torch.get_rng_state()
    model = mhc.load_model(str(trained / name / inside))
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    stored = torch.load(trained / "single/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)


def test_a_block_is_read_across_pieces():
    whole = torch.arange(35).view(5, 7)
    pieces = [([0, 0], whole[:2]), ([2, 0], whole[2:, :3]), ([2, 3], whole[2:, 3:]), ([5, 0], whole[5:])]
    assert torch.equal(StoredTensor(whole.shape, pieces).read([1, 2], [3, 4]), whole[1:4, 2:6])


def test_one_flipped_bit_in_a_weight_is_noticed(runs):
    last = runs / "single/checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    content[content.index(mhc.load_model(last).head.weight.detach().numpy().tobytes())] ^= 1
    last.write_bytes(content)
    with pytest.raises(UsageError, match=r"damaged.*checksum"):
        mhc.load_model(runs / "single")


def test_a_missing_shard_points_to_the_checkpoint_before(runs):
    (runs / "sharded/checkpoints/last.ckpt/__0_0.distcp").unlink()
    with pytest.raises(UsageError, match=r"damaged.*use .*step-00000001\.ckpt"):
        mhc.load_model(runs / "sharded")


@pytest.mark.parametrize("part", ["header.pt", "__0_0.distcp", ".metadata"])
def test_a_part_of_a_sharded_checkpoint_points_to_its_folder(trained, part):
    with pytest.raises(UsageError, match="give its folder"):
        mhc.load_model(trained / "sharded/checkpoints/last.ckpt" / part)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"format_version": 1}, "not an mhc checkpoint"),
        ({"state_dict": {}}, "no format_version"),
        ([1, 2], "no format_version"),
        ({"format_version": 1, "path": Path("x")}, "pickled objects"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(UsageError, match=message):
        mhc.load_model(tmp_path / "other.ckpt")
