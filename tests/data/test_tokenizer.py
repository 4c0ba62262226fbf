import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from mhc import data
from mhc.errors import UsageError

END_TOKENS = {"gpt2": "<|endoftext|>", "llama": "</s>", "t5": "</s>", "bert": "[SEP]"}


def library_ids(path, text):
    return Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids


def word_level(write, vocabulary):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] = vocabulary
    return write("words.json", json.dumps(definition))


def test_bytes_are_utf8_and_decode_whatever_a_model_samples():
    tokenizer = data.load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.end_id) == (257, 256)
    assert tokenizer.encode("aé") == [97, 0xC3, 0xA9]
    assert tokenizer.decode([97, 0xC3, 0xA9, 256, 0xC3, 300]) == "aé<|endoftext|>\ufffd\ufffd"


@pytest.mark.parametrize("name", END_TOKENS)
def test_records_get_the_librarys_ids_and_its_end_token(write, prepare, tokenizer_files, name):
    file = tokenizer_files[name]
    end = Tokenizer.from_file(str(file)).token_to_id(END_TOKENS[name])
    corpus = prepare(write("a.jsonl", '{"text": "The streams mix"}\n{"text": "experts wait."}'), file)
    expected = [*library_ids(file, "The streams mix"), end, *library_ids(file, "experts wait.")]
    assert corpus.tokens.tolist() == expected


@pytest.mark.filterwarnings("ignore:the tokenizer")
@pytest.mark.parametrize("name", END_TOKENS)
@pytest.mark.parametrize("spaces", [True, False])
def test_a_long_document_gets_the_ids_of_the_whole(write, prepare, tokenizer_files, prose, monkeypatch, name, spaces):
    monkeypatch.setattr("mhc.data.chunks.PIECE_CHARS", 500)
    monkeypatch.setattr("mhc.data.chunks._BATCH_CHARS", 3000)
    words = [*re.findall(r"\w+| +|\W" if spaces else r"\w+|\S", prose), END_TOKENS[name]]
    text = "".join(random.Random(0).choices(words, k=6000))
    corpus = prepare(write("a.txt", text), tokenizer_files[name])
    assert (corpus.tokens.tolist(), corpus.documents) == (library_ids(tokenizer_files[name], text), 1)


def test_saved_truncation_padding_and_dropout_are_switched_off(write, tokenizer_files, prose):
    tokenizer = Tokenizer.from_file(str(tokenizer_files["gpt2"]))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=500)
    tokenizer.model.dropout = 0.5
    loaded = data.load_tokenizer(write("set.json", tokenizer.to_str()))
    assert loaded.encode(prose) == library_ids(tokenizer_files["gpt2"], prose)


@pytest.mark.parametrize(("words", "dtype"), [(65_535, np.uint16), (65_536, np.uint32)])
def test_large_vocabularies_keep_their_ids_and_gain_an_end_token(write, prepare, words, dtype):
    file = word_level(write, {f"w{i}": i for i in range(words)})
    corpus = prepare(write("a.jsonl", '{"text": "w65534"} {"text": "w1"}'), file)
    assert (corpus.tokens.tolist(), corpus.tokens.dtype) == ([65_534, words, 1], dtype)


def test_the_added_end_token_takes_no_id_that_is_in_use(write):
    gapless = data.load_tokenizer(word_level(write, {"a": 0, "b": 1}))
    assert (gapless.end_id, gapless.vocab_size, gapless.decode([2])) == (2, 3, "<|endoftext|>")
    gaps = data.load_tokenizer(word_level(write, {"a": 0, "b": 3, "c": 9}))
    assert (gaps.end_id, gaps.vocab_size, gaps.decode([3])) == (10, 11, "b")


def test_text_that_the_tokenizer_loses_is_reported(write, prepare):
    path = write("a.txt", "a z a y")
    with pytest.warns(UserWarning, match="turned 2 words or characters into its unknown token"):
        prepare(path, word_level(write, {"a": 0, "?": 1}))
    with pytest.warns(UserWarning, match="dropped 2 kinds of character, such as 'yz'"):
        prepare(path, write("bpe.json", Tokenizer(models.BPE({"a": 0, " ": 1}, [])).to_str()))
    with pytest.raises(UsageError, match="cannot encode this text"):
        prepare(path, word_level(write, {"a": 0}))


@pytest.mark.parametrize("name", ["bytes", "gpt2", "no end token"])
def test_a_stored_tokenizer_comes_back_the_same(write, tokenizer_files, tmp_path, name):
    specs = {"bytes": "bytes", "no end token": word_level(write, {"mix": 0, "?": 1}), **tokenizer_files}
    original = data.load_tokenizer(specs[name])
    original.save(tmp_path / "run")
    for copy in [
        data.tokenizer_from_state(json.loads(json.dumps(original.state()))),
        data.tokenizer_from_folder(tmp_path / "run"),
        data.load_tokenizer(tmp_path / "run"),
    ]:
        assert copy.state() == original.state()
        assert (copy.vocab_size, copy.end_id) == (original.vocab_size, original.end_id)
        assert copy.encode("mix café") == original.encode("mix café")


def test_a_hub_name_is_asked_of_the_hub(tokenizer_files, prose, monkeypatch):
    def download(repo_id, **options):
        if repo_id != "org/model":
            raise OSError("404 Not Found\nRequest ID")
        return str(tokenizer_files["gpt2"])

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    tokenizer = data.load_tokenizer("org/model")
    assert tokenizer.decode(tokenizer.encode(prose)) == prose
    with pytest.raises(UsageError, match=r"no tokenizer 'byte'.*\(404 Not Found\)"):
        data.load_tokenizer("byte")


def test_a_bad_tokenizer_names_the_cause(write, tmp_path):
    for spec, message in [
        (tmp_path / "missing.json", "cannot read the tokenizer"),
        (write("config.json", '{"dim": 4}'), "is not a tokenizer.json"),
        (write("tokenizer.model", b"\n\x0e\xff\xfe\x80"), "is a binary file"),
        (write("cut/mhc-tokenizer.json", '{"vers').parent, "is damaged"),
        (write("odd/mhc-tokenizer.json", "[]").parent, "is damaged"),
        (write("new/mhc-tokenizer.json", '{"version": 2}').parent, "upgrade mhc"),
    ]:
        with pytest.raises(UsageError, match=message):
            data.load_tokenizer(spec)


@pytest.mark.parametrize("name", [".", "config.json"])
def test_an_export_for_transformers_gives_the_tokenizer_that_its_config_records(write, tokenizer_files, name):
    folder = write("tokenizer.json", tokenizer_files["gpt2"].read_bytes()).parent
    write("config.json", json.dumps({"mhc_tokenizer": {"version": 1, "kind": "tokenizers", "name": "a", "end_id": 5}}))
    assert data.load_tokenizer(folder / name).end_id == 5
    write("config.json", json.dumps({"mhc_tokenizer": {"version": 1, "kind": "bytes", "name": "bytes"}}))
    assert data.load_tokenizer(folder / name).name == "bytes"
