"""A tiny chat tokenizer laid out as Gemma's is, and saved by transformers."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
)
GENERATION = {"bos_token_id": 2, "eos_token_id": [1, 5], "do_sample": True, "temperature": 0.6, "top_p": 0.9}


def gemma_like():
    """`</s>` is an HTML tag, and `<eos>` can also be reached by merges."""
    pieces = [*SPECIAL, "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "<e", "os", "os>", "<eo"]
    merges = [("<", "e"), ("o", "s"), ("os", ">"), ("<e", "os>")]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Replace(" ", "▁"), decoders.Replace("▁", " ")
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<s>", "</s>", AddedToken("<tool>", lstrip=True, normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    return tokenizer


def save_chat_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=gemma_like(),
        **{f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")},
        extra_special_tokens=SPECIAL[4:],
        chat_template={"default": TEMPLATE, "tool_use": "tools: " + TEMPLATE},
        padding_side="left",
    )
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return tokenizer
