"""Generating from saved models: where a text starts and stops, and transformers' caches."""

import pytest
import torch

from mhc import cli
from mhc.data import load_tokenizer
from mhc.errors import UsageError
from mhc.formats.export import export_model
from mhc.formats.load import Saved
from mhc.models import generate
from tests.formats.samples import scrambled
from tests.formats.tokenizer_samples import save_chat_tokenizer
from tests.integrations import tiny


class Scripted(torch.nn.Embedding):
    """Says `script`, and keeps the first ids that it is given."""

    def __init__(self, script):
        super().__init__(112, 1)
        self.script, self.prompt = iter(script), None

    def forward(self, ids):
        self.prompt = self.prompt or ids[0].tolist()
        return torch.nn.functional.one_hot(torch.full_like(ids, next(self.script)), 112).float()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_tokenizer(folder)
    return load_tokenizer(folder)


@pytest.mark.parametrize("stop", [1, 5])
def test_a_text_starts_with_the_start_token_and_ends_at_any_stop_token(chat, stop):
    model = Scripted([*chat.encode("cd"), stop, *chat.encode("e")])
    assert Saved(model, chat).complete("ab", 4, temperature=0) == "abcd"
    assert model.prompt == [2, *chat.encode("ab")]


@pytest.mark.parametrize(("prompt", "mode", "ids"), [("", None, [2]), ("<bos><start_of_turn>", "parse", [2, 4])])
def test_the_start_token_comes_once(chat, prompt, mode, ids):
    model = Scripted([1])
    assert Saved(model, chat).complete(prompt, 1, temperature=0, special_tokens=mode) == prompt
    assert model.prompt == ids


def test_each_row_repeats_the_stop_token_that_it_drew():
    model, ids = scrambled(), torch.randint(256, (2, 5))
    free = generate(model, ids, 6, seed=0)[:, 5:].tolist()
    stopped = generate(model, ids, 6, seed=0, stop_id=[free[0][1], free[1][3]])[:, 5:].tolist()
    assert stopped == [free[0][:2] + free[0][1:2] * 2, free[1][:4]]


@pytest.mark.parametrize("family", ["gpt2", "llama", "deepseek_v4", "mamba"])
@pytest.mark.parametrize("window", [None, 6])
def test_a_transformers_model_uses_its_cache_and_says_the_same(family, window):
    model, lengths = tiny.model(family), []
    model.generation_config.update(repetition_penalty=5.0, num_beams=2, eos_token_id=list(range(64)))
    ids = torch.randint(1, 64, (2, 4))
    # V4 compresses spans counted from the first column, so padding changes its result in transformers too.
    mask = None if family == "deepseek_v4" else torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    options = {"mask": mask, "seed": 0, "temperature": 0.5, "window": window}
    want = generate(torch.nn.Sequential(model), ids, 8, **options)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    assert torch.equal(generate(model, ids, 8, **options), want)
    assert lengths[:3] == [4, 1, 1]
    assert (len(lengths), model.generation_config.num_beams) == (8, 2)


@pytest.mark.parametrize(
    ("words", "message"), [(["--prompt", "caf\udce9"], "not UTF-8 at character 4"), (["--seed", "9" * 30], "seed")]
)
def test_a_bad_prompt_or_seed_gets_one_line(tmp_path, capsys, words, message):
    export_model(scrambled(), load_tokenizer("bytes"), tmp_path)
    assert cli.main(["generate", str(tmp_path), *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_tiny_temperature_is_greedy():
    model, ids = scrambled(), torch.randint(256, (2, 5))
    assert torch.equal(generate(model, ids, 3, temperature=1e-320), generate(model, ids, 3, temperature=0))
    with pytest.raises(UsageError, match="64 bits"):
        generate(model, ids, 1, seed=2**64)


def test_top_p_samples_among_the_fewest_tokens_that_reach_it():
    model = torch.nn.Embedding.from_pretrained(torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(4, 4))
    drawn = {
        p: set(generate(model, torch.ones(200, 1).long(), 1, top_p=p, seed=0)[:, 1].tolist()) for p in (0.4, 0.7, 1)
    }
    assert drawn == {0.4: {1}, 0.7: {1, 3}, 1: {0, 1, 2, 3}}
