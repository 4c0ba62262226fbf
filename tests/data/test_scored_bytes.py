import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from mhc import data
from mhc.data.reader import Reader
from mhc.data.scored_bytes import scored_bytes

TEXTS = ["龍 opens with a rare character, 😀", " A space first,  and\ttwo.\n", "naïve <|endoftext|> 专家 \ufffd."]


def size(path, tokenizer):
    tokenizer = data.load_tokenizer(tokenizer)
    tokens = data.prepare(path, tokenizer, progress=False).tokens
    return scored_bytes(tokens, tokenizer, [path], Reader()), tokens


@pytest.mark.parametrize("block", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize("name", ["bytes", "gpt2", "fallback"])
def test_a_tokenizer_that_loses_nothing_scores_all_but_its_first_token(
    write, tmp_path, monkeypatch, tokenizer_files, name, block
):
    """The first token is one byte of a character; or, like Llama's, a mark that stands for no text."""
    monkeypatch.setattr("mhc.data.scored_bytes._BLOCK_TOKENS", block)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257}
    llama = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    llama.decoder = decoders.Sequence(steps)
    llama.save(str(tmp_path / "llama.json"))
    spec = {"bytes": "bytes", "gpt2": tokenizer_files["gpt2"], "fallback": tmp_path / "llama.json"}[name]

    expected = len("".join(TEXTS).encode()) - (name != "fallback")
    found, tokens = size(write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in TEXTS)), spec)
    assert found == size(write("a.bin", np.array(tokens, "<u2").tobytes()), spec)[0] == expected


@pytest.mark.filterwarnings("ignore:the tokenizer")
@pytest.mark.parametrize("unknown", [None, "[UNK]"])
def test_what_a_tokenizer_drops_or_does_not_know_is_not_counted(write, tmp_path, unknown):
    Tokenizer(models.BPE({"a": 0, "é": 1, "[UNK]": 2}, [], unk_token=unknown)).save(str(tmp_path / "t.json"))
    text = "a" + "".join(random.Random(0).choices("aé专家UNKxyz", k=1000))
    assert size(write("a.txt", text), tmp_path / "t.json")[0] == text.count("a") - 1 + 2 * text.count("é")
