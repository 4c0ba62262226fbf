import json
import random
import re
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mhc import data
from mhc.errors import UsageError
from tests.formats.tokenizer_samples import GENERATION, TEMPLATE, gemma_like, save_chat_tokenizer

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
def test_a_bare_file_s_only_candidate_is_its_end_token(tokenizer_files, prose, name):
    file = tokenizer_files[name]
    tokenizer = data.load_tokenizer(file)
    assert tokenizer.end_id == Tokenizer.from_file(str(file)).token_to_id(END_TOKENS[name])
    assert tokenizer.prefix == ((1,) if name == "llama" else ())
    assert tokenizer.encode(prose) == library_ids(file, prose)


@pytest.mark.filterwarnings("ignore:the tokenizer")
@pytest.mark.parametrize("name", END_TOKENS)
@pytest.mark.parametrize("spaces", [True, False])
def test_a_long_document_gets_the_ids_of_the_whole(write, tokenizer_files, prose, monkeypatch, name, spaces):
    monkeypatch.setattr("mhc.data.chunks.PIECE_CHARS", 500)
    monkeypatch.setattr("mhc.data.chunks._BATCH_CHARS", 3000)
    words = [*re.findall(r"\w+| +|\W" if spaces else r"\w+|\S", prose), END_TOKENS[name]]
    text = "".join(random.Random(0).choices(words, k=6000))
    tokenizer = data.load_tokenizer(tokenizer_files[name]).reading("parse")
    tokenizer.prefix = ()
    corpus = data.prepare(write("a.txt", text), tokenizer, progress=False)
    assert (corpus.tokens.tolist(), corpus.documents) == (library_ids(tokenizer_files[name], text), 1)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_tokenizer(folder)
    return folder


@pytest.mark.parametrize("name", [".", "tokenizer.json"])
def test_special_tokens_are_those_that_the_source_declares(chat, name):
    tokenizer = data.load_tokenizer(chat / name)
    assert (tokenizer.end_id, tokenizer.start_id, tokenizer.separator, tokenizer.stop_ids) == (1, 2, (1, 2), [1, 5])
    assert tokenizer.special_ids == {0, 1, 2, 4, 5}
    assert tokenizer.declared.chat_templates == {"default": TEMPLATE, "tool_use": "tools: " + TEMPLATE}
    assert tokenizer.declared.generation == GENERATION


@pytest.mark.parametrize(
    ("name", "content", "end"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "<end_of_turn>", "special": True}}, 5),
        ("tokenizer_config.json", {"eos_token": "<new>"}, 109),
        ("special_tokens_map.json", {"eos_token": "<eos>"}, 1),
        ("generation_config.json", {"eos_token_id": [1, 5]}, 1),
        ("config.json", {"eos_token_id": None, "text_config": {"eos_token_id": 1}}, 1),
    ],
)
def test_each_of_hugging_face_s_files_can_declare_the_end_token(write, name, content, end):
    folder = write("tokenizer.json", gemma_like().to_str()).parent
    with pytest.raises(UsageError, match=r"does not declare.*<eos>.*tokenizer_config\.json"):
        data.load_tokenizer(folder)
    write(name, json.dumps(content))
    assert data.load_tokenizer(folder).end_id == end


def test_a_bare_file_s_end_token_is_what_it_appends(write):
    tokenizer = gemma_like()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    assert data.load_tokenizer(write("t5.json", tokenizer.to_str())).separator == (1,)
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.BertProcessing(("", 5), ("", 4))]
    )
    assert data.load_tokenizer(write("bert.json", tokenizer.to_str())).separator == (5, 4)


def test_credentials_and_code_in_a_tokenizer_s_config_are_not_kept(write):
    config = {"eos_token": "<eos>", "token": "hf_a", "use_auth_token": "hf_b", "auto_map": {}, "vocab_file": "/home"}
    write("tokenizer_config.json", json.dumps(config | {"chat_template": [{"name": "rag", "template": "x"}]}))
    declared = data.load_tokenizer(write("tokenizer.json", gemma_like().to_str())).declared
    assert (declared.config, declared.chat_templates) == ({"eos_token": "<eos>"}, {"rag": "x"})


@pytest.mark.parametrize("name", [*END_TOKENS, "chat", "words", "bytes"])
def test_a_spelt_special_token_is_text_unless_it_is_parsed(write, tokenizer_files, chat, name):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "</s>": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["</s>"])
    specs = {"chat": chat, "words": write("words.json", words.to_str()), "bytes": "bytes", **tokenizer_files}
    tokenizer = data.load_tokenizer(specs[name])
    text = "a <s>12</s> " + " ".join(tokenizer.decode([id]) for id in sorted(tokenizer.special_ids)) + " <tool>"
    for mode in ("auto", "text"):
        assert tokenizer.special_ids.isdisjoint(tokenizer.reading(mode).encode(text))
    assert tokenizer.special_ids <= set(tokenizer.reading("parse").encode(text))
    if name in ("gpt2", "chat", "bytes"):  # The others lose characters.
        assert tokenizer.decode(tokenizer.encode(text)).replace(" <tool>", "<tool>") == text.replace(
            " <tool>", "<tool>"
        )
    if name == "chat":
        assert tokenizer.encode("<s>1</s> <tool>") == gemma_like().encode("<s>1</s> <tool>").ids[1:]


@pytest.mark.parametrize(
    ("text", "as_record", "as_file"),
    [
        ("was <s>12</s>, now <s>9</s>\n", False, False),
        ("the </s> token", False, True),
        ("one\n</s>\ntwo", False, True),
        ("one</s>\n", True, True),
        ("<s>one</s><s>two</s>", True, True),
    ],
)
def test_what_may_be_a_separator_is_refused_until_the_user_says(tokenizer_files, text, as_record, as_file):
    tokenizer = data.load_tokenizer(tokenizer_files["llama"])
    for record, refused in ((True, as_record), (False, as_file)):
        with pytest.raises(UsageError, match="special_tokens=parse") if refused else nullcontext():
            tokenizer.check_text(text, record=record)
        for mode in ("text", "parse"):
            tokenizer.reading(mode).check_text(text, record=record)


def test_a_tokenizer_of_version_1_keeps_its_ids_and_its_cache_key():
    state = {"version": 1, "kind": "tokenizers", "name": "gemma", "end_id": 7, "definition": gemma_like().to_str()}
    tokenizer = data.tokenizer_from_state(state)
    assert (tokenizer.separator, tokenizer.encode("<eos></s>")) == ((7,), [1, 7])
    assert (tokenizer.state(), tokenizer.identity()) == (state, state | {"name": ""})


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


@pytest.mark.parametrize("name", ["bytes", "gpt2", "no end token", "chat"])
@pytest.mark.parametrize("mode", ["auto", "parse"])
def test_a_stored_tokenizer_comes_back_the_same(write, tokenizer_files, chat, tmp_path, name, mode):
    specs = {"bytes": "bytes", "no end token": word_level(write, {"mix": 0, "?": 1}), "chat": chat, **tokenizer_files}
    original = data.load_tokenizer(specs[name]).reading(mode)
    original.save(tmp_path / "run")
    for copy in [
        data.tokenizer_from_state(json.loads(json.dumps(original.state()))),
        data.tokenizer_from_folder(tmp_path / "run"),
        data.load_tokenizer(tmp_path / "run"),
    ]:
        assert copy.state() == original.state()
        assert (copy.vocab_size, copy.end_id) == (original.vocab_size, original.end_id)
        assert copy.encode("mix café") == original.encode("mix café")
        assert (copy.special_tokens, copy.prefix, copy.declared) == (mode, original.prefix, original.declared)


def test_a_hub_name_is_asked_of_the_hub(chat, tmp_path, monkeypatch):
    def download(repo_id, allow_patterns):
        if repo_id != "org/model":
            raise OSError("404 Not Found\nRequest ID")
        for file in (file for pattern in allow_patterns for file in chat.glob(pattern)):
            (copy := tmp_path / file.relative_to(chat)).parent.mkdir(exist_ok=True)
            shutil.copy(file, copy)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert data.load_tokenizer("org/model").state() == data.load_tokenizer(chat).state() | {"name": "org/model"}
    with pytest.raises(UsageError, match=r"no tokenizer 'byte'.*\(404 Not Found\)"):
        data.load_tokenizer("byte")


def test_a_bad_tokenizer_names_the_cause(write, tmp_path):
    for spec, message in [
        (tmp_path / "missing.json", "cannot read the tokenizer"),
        (write("config.json", '{"dim": 4}'), "is not a tokenizer.json"),
        (write("tokenizer.model", b"\n\x0e\xff\xfe\x80"), "is a binary file"),
        (write("cut/mhc-tokenizer.json", '{"vers').parent, "is damaged"),
        (write("odd/mhc-tokenizer.json", "[]").parent, "is damaged"),
        (write("new/mhc-tokenizer.json", '{"version": 3}').parent, "upgrade mhc"),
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
