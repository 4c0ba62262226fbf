import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mhc import data

PROSE = "The café's 12345 streams mix,  and\tnaïve experts (all 8!) wait.\n\n  Ещё 专家 — done.\n"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder of cache entries, new for each test."""
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MHC_CACHE_DIR", str(root))
    return root / "tokens"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def prepare():
    def prepare(path, tokenizer="bytes", **options):
        return data.prepare(path, data.load_tokenizer(tokenizer), progress=False, **options)

    return prepare


@pytest.fixture
def read(prepare):
    """The documents of a corpus, recovered from its byte tokens."""

    def read(path, **options):
        tokens = prepare(path, **options).tokens
        stream = tokens.clip(max=255).astype("u1").tobytes()  # 0xFF is never part of UTF-8.
        return [document.decode() for document in stream.split(b"\xff")]

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Puts block boundaries inside characters, line ends and records."""
    for module in ("compression", "text"):
        monkeypatch.setattr(f"mhc.data.{module}.BLOCK_BYTES", 13)


@pytest.fixture(scope="session")
def prose():
    return PROSE


@pytest.fixture(scope="session")
def tokenizer_files(tmp_path_factory):
    """Tiny tokenizers built as those of GPT-2, Llama 2, T5 and BERT are."""
    gpt2 = Tokenizer(models.BPE())
    gpt2.pre_tokenizer, gpt2.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    llama = Tokenizer(models.BPE(unk_token="<unk>"))
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    t5 = Tokenizer(models.Unigram())
    t5.pre_tokenizer = pre_tokenizers.Metaspace()
    bert = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    bert.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    alphabet, quiet = pre_tokenizers.ByteLevel.alphabet(), {"show_progress": False}
    recipes = {
        "gpt2": (
            gpt2,
            trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, **quiet),
        ),
        "llama": (
            llama,
            trainers.BpeTrainer(vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], **quiet),
        ),
        "t5": (t5, trainers.UnigramTrainer(special_tokens=["</s>", "<unk>"], unk_token="<unk>", **quiet)),
        "bert": (bert, trainers.WordPieceTrainer(vocab_size=90, special_tokens=["[UNK]", "[SEP]"], **quiet)),
    }
    folder = tmp_path_factory.mktemp("tokenizers")
    for name, (tokenizer, trainer) in recipes.items():
        tokenizer.train_from_iterator([PROSE] * 3, trainer)
        tokenizer.save(str(folder / f"{name}.json"))
    return {name: folder / f"{name}.json" for name in recipes}
