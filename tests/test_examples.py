"""The scripts in examples/, and the code in the transformers guide, run as a user would run them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.integrations import tiny

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        """What the script printed, and the losses in that."""
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        printed = capsys.readouterr().out
        return printed, [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]

    return run


@pytest.fixture
def pretrained(tmp_path):
    """A folder with a tiny Llama and a tokenizer of single characters."""
    vocabulary = {character: index for index, character in enumerate("?abcdefghijklmnopqrstuvwxyz .,()=_")}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(tmp_path / "pretrained")
    tiny.model("llama").save_pretrained(tmp_path / "pretrained")
    return tmp_path / "pretrained"


def test_own_model(run):
    _, (first, last) = run("own_model.py", "--steps", 10)
    assert last < first - 0.5


def test_retrofit(run, pretrained, tmp_path, capsys):
    arguments = ("retrofit.py", tmp_path / "out", "--model", pretrained, "--steps", 10)
    printed, (before, retrofitted, tuned, reloaded) = run(*arguments)
    assert retrofitted == pytest.approx(before, abs=5e-4)
    assert reloaded == tuned < before
    spreads = [float(spread) for spread in re.findall(r"differ by ([\d.]+)", printed)]
    assert spreads[0] == 0 < spreads[1] == spreads[2]
    with pytest.raises(SystemExit):
        run(*arguments)
    assert "name a new folder" in capsys.readouterr().err


def test_int8_experts(run):
    _, (eager, plain, int8, trained) = run("int8_experts.py", "--steps", 3)
    assert plain == pytest.approx(eager, abs=2e-5)
    assert int8 == pytest.approx(eager, abs=0.01)
    assert trained < int8 - 0.1


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("download", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_guide(download, pretrained, tmp_path, monkeypatch):
    """Its Python blocks run in order, and hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "transformers.md").read_text(), re.DOTALL)
    assert len(blocks) > 5
    code = "\n".join(blocks)
    if not download:
        code, replaced = re.subn('"HuggingFaceTB/SmolLM2-135M-Instruct"', lambda _: repr(str(pretrained)), code)
        assert replaced == 1
    exec(compile(code, "transformers.md", "exec"), {})
