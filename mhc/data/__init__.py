"""Files -> memory-mapped tokens -> batches."""

from mhc.data.batches import Batch, document_ids, split, validation_batch, validation_windows
from mhc.data.cache import Corpus
from mhc.data.corpus import prepare
from mhc.data.sampler import Mixture, training_batch
from mhc.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_from_folder, tokenizer_from_state

__all__ = [
    "Batch",
    "Corpus",
    "Mixture",
    "Tokenizer",
    "document_ids",
    "load_tokenizer",
    "prepare",
    "split",
    "tokenizer_from_folder",
    "tokenizer_from_state",
    "training_batch",
    "validation_batch",
    "validation_windows",
]
