"""Which of a conversation's text is to be learnt.

An answer is learnt behind the very text that generation would give the model: the earlier messages and the generation
prompt. Answers share a sequence for as long as each one's prompt continues the text before it. If the template rewrites
an earlier turn, as Qwen3's does when it drops reasoning, the next answer opens a new sequence.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mhc.data.chat.records import Conversation, Message
from mhc.data.chat.template import ChatTemplate, shared_length
from mhc.data.tokenizer import Tokenizer

# A model that can reason has a generation prompt for each mode, and only one of them leads to a given answer.
_MODES: dict[str, tuple[Any, Any]] = {"enable_thinking": (False, True), "thinking_mode": ("chat", "thinking")}
_ANCHOR = "mhcanchor"
_WORD = re.compile(r"[^\W\d_]{2,}")


class Rendered(NamedTuple):
    """The marked text of one sequence, and the start and stop of each answer in it."""

    text: str
    answers: list[tuple[int, int]]


def render_answers(template: ChatTemplate, conversation: Conversation) -> list[Rendered]:
    """The conversation's sequences. It raises a `ValueError` if their targets cannot be told."""
    conversation = template.protected(conversation)
    try:
        return _sequences(template, conversation)
    except ValueError:
        if any("tool_calls" in message for message in conversation.messages):
            with suppress(ValueError):  # Some templates take a call's arguments only as JSON text.
                messages = list(map(_with_arguments_as_text, conversation.messages))
                return _sequences(template, conversation._replace(messages=messages))
        raise


def encode_answers(tokenizer: Tokenizer, sequences: Sequence[Rendered]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids of each sequence, and which of them are targets: those that hold any of an answer's text."""
    encoded = tokenizer.encode_marked([sequence.text for sequence in sequences])
    for (text, answers), (ids, offsets) in zip(sequences, encoded, strict=True):
        targets = np.zeros(len(ids), bool)
        for start, stop in answers:
            inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < stop))
            # A prompt's last special token may take in the white space that opens the answer.
            in_prompt = int(ids[inside[0]]) in tokenizer.special_ids and text[offsets[inside[0], 0] : start].strip()
            targets[inside[1:] if in_prompt else inside] = True
        yield ids, targets


def left_out(template: ChatTemplate, conversation: Conversation, sequences: Sequence[Rendered]) -> set[str]:
    """The kinds of things in a conversation that its template does not show."""
    text, messages = template.unmarked("".join(sequence.text for sequence in sequences)), conversation.messages
    parts = [(f"{message['role']} messages", message["content"]) for message in messages[: conversation.answers[-1]]]
    for answer in (messages[at] for at in conversation.answers):
        parts += [("reasoning", answer.get("reasoning_content")), ("text beside tool calls", answer["content"])]
    for tool in conversation.tools or ():
        parts.append(
            ("tools", (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("description"))
        )
    return {kind for kind, part in parts if isinstance(part, str) and not _shows(text, part)}


def _sequences(template: ChatTemplate, conversation: Conversation) -> list[Rendered]:
    sequences: list[Rendered] = []
    for at in conversation.answers:
        text, start = _answer(template, conversation, at)
        continues = sequences and text[:start].startswith(sequences[-1].text)
        earlier = sequences.pop().answers if continues else []
        sequences.append(Rendered(text, [*earlier, (start, len(text))]))
    return sequences


def _answer(template: ChatTemplate, conversation: Conversation, at: int) -> tuple[str, int]:
    """The text through the end of the answer `at`, and where that answer starts."""
    modes = [{name: value} for name, values in _MODES.items() if template.mentions(name) for value in values]
    tried = []
    for mode in [{}, *modes]:
        prompt = template.render(conversation, at, prompt=True, **mode)
        text = template.render(conversation, at + 1, prompt=False, **mode)
        if not text.startswith(prompt) and (answer := _after_prompt(template, conversation, at, text, mode)):
            text = prompt + answer
        if prompt and text.startswith(prompt):
            _check_shown(conversation.messages[at], at, template.unmarked(text[len(prompt) :]))
            return template.through_end_of_turn(conversation, at, text, len(prompt), **mode), len(prompt)
        tried.append((template.unmarked(prompt), template.unmarked(text)))
    same = shared_length(*tried[0])
    prompt, text = (whole[max(same - 20, 0) : same + 30] for whole in tried[0])
    raise ValueError(
        f"the targets of message {at + 1} cannot be told: the chat template's generation prompt has {prompt!r} where "
        f"the conversation has {text!r}. Give data.chat_template one whose answers follow its prompt"
    )


def _after_prompt(template: ChatTemplate, conversation: Conversation, at: int, text: str, mode: dict[str, Any]) -> str:
    """The end of `text` that follows the generation prompt, or "" if it has no such prompt.

    An answer can change how the turns before it are written: Mistral's templates give the system message only to a
    user's turn that is last. So the two texts are lined up at a word that is added to the message before the answer.
    """
    messages = list(conversation.messages)
    messages[at - 1] = messages[at - 1] | {"content": messages[at - 1]["content"] + _ANCHOR}
    anchored = conversation._replace(messages=messages)
    prompt = template.render(anchored, at, prompt=True, **mode).split(_ANCHOR)
    whole = template.render(anchored, at + 1, prompt=False, **mode).split(_ANCHOR)
    if len(prompt) == len(whole) == 2 and whole[1].startswith(prompt[1]) and text.endswith(whole[1]):
        return whole[1][len(prompt[1]) :]
    return ""


def _check_shown(message: Message, at: int, answer: str) -> None:
    """A template that knows no tool calls would turn one into an empty answer."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if not all(_shows(answer, part) for part in names or [message["content"]]):
        what = "a tool call" if names else "the text"
        raise ValueError(
            f"the chat template leaves out {what} of message {at + 1}: give data.chat_template one that shows it"
        )


def _shows(text: str, part: str) -> bool:
    """By its last word, since a template may trim a part, quote it, or cut the reasoning from its start."""
    words = _WORD.findall(part.rpartition("</think>")[2][-200:])
    return not words or words[-1] in text or json.dumps(words[-1])[1:-1] in text


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
