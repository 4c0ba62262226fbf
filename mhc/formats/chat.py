"""A conversation with a saved model."""

import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mhc import adapters
from mhc.data.chat.records import Message
from mhc.data.chat.template import ChatTemplate, with_chat_template
from mhc.errors import UsageError
from mhc.formats.load import Saved
from mhc.models import generate


class Chat:
    """`reply` answers a message, and remembers both in `messages`.

    template: as `data.chat_template`. By default it is the one that the model was trained with.
    """

    def __init__(self, saved: Saved, system: str | None = None, template: str | None = None) -> None:
        self.model, self.tokenizer = saved.model, with_chat_template(saved.tokenizer, template)
        self.template = ChatTemplate(self.tokenizer)
        positions = adapters.from_model_config(saved.model_config).max_positions if saved.model_config else None
        self.window = positions or saved.seq_len
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._first = len(self.messages)  # The system message is never forgotten.

    def reply(
        self,
        text: str,
        tokens: int,
        *,
        write: Callable[[str], object] | None = None,
        in_step: bool = False,
        **sampling: Any,
    ) -> str:
        """The answer, of at most `tokens` tokens. `sampling` are keywords of `generate`.

        write: is given the answer's text as it grows.
        in_step: run all `tokens` steps even if the answer ends sooner, as the ranks of a sharded model must.
        """
        prompt, stops = self.prompt_ids(text), self.tokenizer.stop_ids
        answer, shown, ended = list[int](), "", False

        def show(final: bool) -> None:
            nonlocal shown
            whole = self.tokenizer.decode(answer)
            whole = whole if final else whole.rstrip("\ufffd")  # The next token may complete that character.
            if write and whole[len(shown) :]:
                write(whole[len(shown) :])
            shown = whole

        def take(new: Tensor) -> None:
            nonlocal ended
            if not (ended := ended or int(new) in stops):
                answer.append(int(new))
                show(final=False)

        ids = torch.tensor([prompt], device=next(self.model.parameters()).device)
        generate(
            self.model, ids, tokens, stop_id=None if in_step else stops, window=self.window, on_token=take, **sampling
        )
        show(final=True)
        self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": shown}]
        return shown

    def prompt_ids(self, text: str) -> list[int]:
        """What the answer to `text` follows. The oldest turns are forgotten until a quarter of the window is free."""
        while True:
            ids = self.template.prompt_ids([*self.messages, {"role": "user", "content": text}])
            if self.window is None or len(ids) <= self.window * 3 // 4:
                return ids
            if len(self.messages) == self._first:
                if len(ids) > self.window:
                    warnings.warn(f"the model sees only the last {self.window:,} tokens of this message", stacklevel=2)
                return ids
            warnings.warn(f"the oldest turns are forgotten, as the model sees {self.window:,} tokens", stacklevel=2)
            del self.messages[self._first : self._first + 2]


def chat_on_stdin(chat: Chat, tokens: int, **sampling: Any) -> None:
    """Answer each line until the input ends. Only the answers go to stdout."""
    for line in _lines():
        chat.reply(line, tokens, write=lambda text: print(printable(text), end="", flush=True), **sampling)
        print(flush=True)


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
            line.encode()  # Python may hand over stray bytes as surrogates.
        except UnicodeError:
            raise UsageError("the input is not UTF-8: convert it, as with iconv") from None
        if not line:
            return
        if text := line.lstrip("\ufeff").strip():
            yield text


def printable(text: str) -> str:
    """A young model writes control codes, which would upset a terminal."""
    return "".join("?" if unicodedata.category(letter) == "Cc" and letter not in "\n\t" else letter for letter in text)
