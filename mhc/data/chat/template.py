"""A tokenizer's chat template: choosing it, rendering with it, and finding the token with which it ends a turn.

Rendered text is marked: each special token that the template wrote is replaced by the tokenizer's placeholder for it.
A special token that a message spells out is left as it is, and so is encoded as text.
"""

import copy
import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from mhc.data.chat.records import Conversation, Message
from mhc.data.chat.sandbox import compile_template
from mhc.data.text import read_text
from mhc.data.tokenizer import Tokenizer
from mhc.data.tokenizer_config import token_text
from mhc.data.vocabulary import PLACEHOLDER, PLACEHOLDER_MARK
from mhc.errors import UsageError

# A noncharacter, put inside each special token of a message while the template runs.
_BREAK = "\ufdd1"
_QUESTION, _ANSWER, _FOLLOW_UP = "mhcquestion", "mhcanswer", "mhcfollowup"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {}}}
TOOL_RESULT = {"role": "tool", "content": _FOLLOW_UP, "name": "probe", "tool_call_id": _CALL["id"]}


class ChatTemplate:
    """The template of a tokenizer that `with_chat_template` gave. `date`, as 2025-01-31, stands for today in it."""

    def __init__(self, tokenizer: Tokenizer, date: str | None = None) -> None:
        self.tokenizer, self.sources = tokenizer, tokenizer.declared.chat_templates
        self.date = (date or datetime.date.today().isoformat()) if self.mentions("strftime_now") else None
        config = tokenizer.declared.config
        named = config | (extra if isinstance(extra := config.get("extra_special_tokens"), dict) else {})
        tokens = {role: token_text(token) for role, token in named.items() if role.endswith("_token")}
        for role, id in (("bos_token", tokenizer.start_id), ("eos_token", tokenizer.end_id)):
            tokens[role] = tokens.get(role) or (None if id is None else tokenizer.decode([id]))
        self.tokens = {role: token for role, token in tokens.items() if token}
        longest_first = sorted(tokenizer.placeholders, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._spellings = {placeholder: token for token, placeholder in tokenizer.placeholders.items()}

    def mentions(self, name: str) -> bool:
        return any(name in source for source in self.sources.values())

    def identity(self) -> list[Any]:
        """All that decides a conversation's ids and targets, as plain data."""
        return [self.tokenizer.identity(), self.sources, self.tokens, self.date, sorted(self.stop_ids)]

    def protected(self, conversation: Conversation) -> Conversation:
        """What `render` takes: the conversation, with its special tokens broken unless they are to be parsed."""

        def protect(text: str) -> str:
            if _BREAK in text or PLACEHOLDER_MARK in text:
                raise ValueError("the text has the noncharacter U+FDD0 or U+FDD1, which is reserved; remove it")
            text.encode()  # JSON can spell half of a surrogate pair.
            while self.tokenizer.special_tokens != "parse" and self._special.search(text):  # They may overlap.
                text = self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)
            return text

        return Conversation(*(_map_strings(part, protect) for part in conversation))

    def render(self, conversation: Conversation, count: int, *, prompt: bool, **options: Any) -> str:
        """The marked text of the first `count` messages, and with `prompt` the generation prompt after them."""
        name = "tool_use" if conversation.tools and "tool_use" in self.sources else "default"
        template = compile_template(self.sources[name])
        variables = self.tokens | {"documents": None} | options | (conversation.options or {})
        variables |= {"messages": conversation.messages[:count], "tools": conversation.tools}
        if self.date:
            variables["strftime_now"] = lambda layout: datetime.date.fromisoformat(str(self.date)).strftime(layout)
        try:
            text = template.render(variables, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template refuses the conversation: {error}") from None
        text = self._special.sub(lambda found: self.tokenizer.placeholders[found[0]], text)
        text = text.replace(_BREAK, "")
        # JSON in ASCII, and the repr of a string, spell the break as an escape.
        return text.replace(ascii(_BREAK)[1:-1], "") if "\\u" in text and _has_break(conversation) else text

    def unmarked(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda found: self._spellings[found[0]], text)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The ids that the answer to `messages` follows."""
        try:
            text = self.render(self.protected(Conversation(messages, [])), len(messages), prompt=True)
        except ValueError as error:
            raise UsageError(str(error)) from None
        return self.tokenizer.encode_marked([text])[0][0].tolist()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generation: the tokenizer's, and those with which the template ends an answer."""
        ends = [self._id(self._ending[0])]
        with suppress(ValueError):
            call: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
            probe = Conversation([{"role": "user", "content": _QUESTION}, call], [1])
            text = self.render(probe, 2, prompt=False)
            closed = self.through_end_of_turn(probe, 1, text, text.rindex("probe"))
            ends.append(self._id(PLACEHOLDER.findall(closed)[-1]))
        return list(dict.fromkeys([*self.tokenizer.stop_ids, *ends]))

    def through_end_of_turn(self, conversation: Conversation, at: int, text: str, start: int, **options: Any) -> str:
        """`text`, whose last message is the answer `at` from `start` on, up to and with its end-of-turn token."""
        end, written = self._ending
        calls = "tool_calls" in conversation.messages[at]
        if written and (found := text.rfind(end, start)) >= 0:
            return text[: found + len(end)]
        if written and calls and text[start:].rstrip().endswith(tuple(self._spellings)):
            return text.rstrip()  # A tool call has an end of its own.
        if not written and not calls:
            return text + end
        if calls:
            answered = conversation._replace(messages=[*conversation.messages[: at + 1], TOOL_RESULT])
            longer = self.render(answered, at + 2, prompt=False, **options)
            if longer.startswith(text) and (opening := _opening_token(longer[len(text) :])):
                return text + opening
        raise ValueError(f"the chat template ends message {at + 1} with no end-of-turn token")

    @cached_property
    def _ending(self) -> tuple[str, bool]:
        """The end-of-turn token, and whether an answer has it. If not, as in GLM's, it opens the next turn."""
        turns = zip(("user", "assistant", "user"), (_QUESTION, _ANSWER, _FOLLOW_UP), strict=True)
        probe = Conversation([{"role": role, "content": content} for role, content in turns], [1])
        try:
            last, inner = (self.render(probe, count, prompt=False) for count in (2, 3))
        except ValueError as error:
            raise UsageError(f"{error}, which is one question and its answer: set data.chat_template") from None
        if _ANSWER not in last:
            raise UsageError("the chat template does not show the text of an answer: set data.chat_template")
        last, inner = (text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0] for text in (last, inner))
        if closing := PLACEHOLDER.findall(last):
            # Of several tokens that always close an answer, the turn ends at the one that stops generation.
            always = PLACEHOLDER.findall(last[: shared_length(last, inner)])
            return next((end for end in always if self._id(end) in self.tokenizer.stop_ids), closing[0]), True
        if inner.startswith(last) and (opening := _opening_token(inner[len(last) :])):
            return opening, False
        raise UsageError(
            f"the chat template ends an answer with {last!r:.40}, which has no special token of the tokenizer "
            f"{self.tokenizer.name}, so generation could not stop there: give data.chat_template one that ends "
            "each answer with {{ eos_token }}"
        )

    def _id(self, marked: str) -> int:
        return int(self.tokenizer.encode_marked([PLACEHOLDER.findall(marked)[0]])[0][0][-1])


def with_chat_template(tokenizer: Tokenizer, template: str | None = None) -> Tokenizer:
    """A copy that declares a chat template and stops at its end of turn, as checkpoints and exports then do.

    template: a Jinja file, Jinja text, or the name of one of the tokenizer's templates. By default it is the
        tokenizer's own or, if that has none, a plain one.
    """
    declared, other = tokenizer.declared, copy.copy(tokenizer)
    if template is not None:
        declared = replace(declared, chat_templates={"default": _source(template, declared.chat_templates)})
        if tokenizer.start_id is None and "bos_token" in declared.chat_templates["default"]:
            # An export's start token would be this one, and the template must give the same ids there.
            declared = replace(declared, config=declared.config | {"bos_token": tokenizer.decode([tokenizer.end_id])})
    elif not declared.chat_templates:
        plain = files(__package__).joinpath("plain.jinja").read_text(encoding="utf-8")
        declared = replace(declared, chat_templates={"default": "{{- bos_token }}\n" * bool(tokenizer.prefix) + plain})
    elif "default" not in declared.chat_templates:
        names = ", ".join(declared.chat_templates)
        raise UsageError(f"{tokenizer.name} has no default chat template: set data.chat_template to one of {names}")
    other.declared = declared
    if (stops := ChatTemplate(other).stop_ids) != other.stop_ids:
        other.declared = replace(declared, generation=declared.generation | {"eos_token_id": stops})
    return other


def shared_length(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _source(template: str, named: dict[str, str]) -> str:
    if "{{" in template or "{%" in template:
        return template
    if template in named:
        return named[template]
    if not (path := Path(template).expanduser()).is_file():
        raise UsageError(f"the chat template {template} does not exist: give a Jinja file, or the template's text")
    if path.suffix == ".json":
        raise UsageError(f"the chat template {template} is JSON: save its chat_template entry as a .jinja file")
    return "".join(read_text(path, None, lambda position: None))


def _opening_token(text: str) -> str | None:
    """`text` through its first special token, if only white space comes before that."""
    found = PLACEHOLDER.search(text)
    return text[: found.end()] if found and not text[: found.start()].strip() else None


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _has_break(conversation: Conversation) -> bool:
    return _map_strings(list(conversation), lambda text: text.replace(_BREAK, "")) != list(conversation)
