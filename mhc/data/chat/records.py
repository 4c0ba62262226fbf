"""A record as a conversation, in the layout that chat templates read. A bad record raises a `ValueError`."""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

# The keys of a record that are read. A Parquet file's other columns stay on the disk.
KEYS = ("messages", "conversations", "conversation", "prompt", "completion", "system", "tools", "chat_template_kwargs")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "function": "tool"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_LAYOUTS = '{"messages": [{"role": "user", "content": "..."}, ...]} or {"prompt": "...", "completion": "..."}'
_OTHER_LAYOUTS = {
    "instruction": "This is Alpaca's layout: join instruction and input as prompt, and rename output to completion",
    "chosen": "This is a preference pair: rename chosen to completion, or to messages if it has the prompt too",
    "role": "This is one message: put each conversation's list of messages under the key messages",
    "text": "For plain text, set data.format=text",
}


class Conversation(NamedTuple):
    """`answers` are the places in `messages` of the turns to learn. `options` are variables for the template."""

    messages: list[Message]
    answers: list[int]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None


def is_chat(names: list[str]) -> bool:
    """Whether a record with these keys is laid out as a conversation."""
    keys = {name.strip().casefold() for name in names}
    return bool(keys.intersection(KEYS[:3])) or {"prompt", "completion"} <= keys


def read_conversation(given: dict[str, Any]) -> Conversation:
    """From `messages`, ShareGPT's `conversations`, or `prompt` and `completion`. A prompt is only context."""
    record = {key.strip().casefold(): value for key, value in given.items() if value is not None}
    if key := next((key for key in KEYS[:3] if key in record), None):
        context, rest = [], _messages(record[key], key)
    elif "prompt" in record and "completion" in record:
        context, rest = _side(record, "prompt", "user"), _side(record, "completion", "assistant")
    else:
        there = ", ".join(repr(key[:40]) + " (null)" * (given[key] is None) for key in list(given)[:20]) or "no key"
        remedy = next((text for key, text in _OTHER_LAYOUTS.items() if key in record), f"Write it as {_LAYOUTS}")
        raise ValueError(f"the record has {there}, and needs messages, or prompt and completion. {remedy}")
    if record.get("system") and not any(message["role"] == "system" for message in context + rest):
        context.insert(0, _message({"role": "system", "content": record["system"]}))

    messages = context + rest
    # An opening greeting follows no prompt. A weight of 0 is OpenAI's mark on a turn that is not to be learnt.
    turns = range(max(len(context), 1), len(messages))
    answers = [at for at in turns if messages[at]["role"] == "assistant" and messages[at].get("weight") != 0]
    if not answers:
        raise ValueError("the conversation has no assistant turn that answers a message; add one, or remove the record")
    options = _decoded(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise ValueError(f"chat_template_kwargs is {options!r:.40}, not an object")
    return Conversation(messages, answers, _objects(record.get("tools") or [], "tools") or None, options)


def _side(record: dict[str, Any], key: str, role: str) -> list[Message]:
    value = record[key]
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, key)


def _messages(value: Any, key: str) -> list[Message]:
    return [_message(message) for message in _objects(value, key)]


def _message(given: Message) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    role, content = str(message.get("role")).strip().casefold(), message.get("content")
    if role == "function_call":  # ShareGPT's tool call
        role, content, message["tool_calls"] = "assistant", None, content
    if role not in _ROLES:
        found = f"the role {message['role']!r:.40}" if "role" in message else f"no role ({given!r:.60})"
        raise ValueError(f"a message has {found}; give it one of system, user, assistant and tool")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls := _objects(calls or [], "tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    elif content is None:
        raise ValueError(f"a message has no content ({given!r:.60}); add it, or remove the message")
    if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}  # Templates read either.
    return message | {"role": _ROLES[role], "content": _text(content, _ROLES[role])}


def _text(content: Any, role: str) -> str:
    match content:
        case None | str():
            return content or ""
        case [*parts] if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise ValueError(f"a message's content is {content!r:.60}; only a string, or a list of text parts, is read")


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """With its arguments as an object, where OpenAI's layout has them as JSON text."""
    call = {key: value for key, value in given.items() if value is not None}
    function = call.get("function") or {key: call.pop(key, None) for key in ("name", "arguments")}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call has no name: {given!r:.60}")
    arguments = _decoded(function.get("arguments") or {}, "a tool call's arguments")
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _objects(value: Any, key: str) -> list[dict[str, Any]]:
    value = _decoded(value, key)
    items = [_decoded(item, key) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{key} is {value!r:.60}, not a list of objects")
    return items


def _decoded(value: Any, key: str) -> Any:
    """Columns whose shape varies are often stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"{key} has the text {value!r:.60}, where objects or their JSON should be") from None
