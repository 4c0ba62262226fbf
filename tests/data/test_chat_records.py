"""Chat records as people save them."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mhc import data
from mhc.data.chat.corpus import prepare_chat
from mhc.errors import UsageError
from tests.data.conversations import CALL, END, TOOLS, assistant, jsonl, sequences, user

BYTES = data.load_tokenizer("bytes")
PLAIN = {"messages": [user("Hé?"), assistant("Yes")]}
OTHER_CALL = {"function": {"name": "add", "arguments": {"a": 1}}}
AGENT = {
    "messages": [user("Go"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "Snow"}, assistant("Ok")]
}


def shown(path):
    """Each sequence's text, with its answers in brackets."""
    texts = []
    for ids, spans in sequences(prepare_chat(path, BYTES, progress=False)):
        for start, stop in reversed(spans):
            ids[start:stop] = [ord("["), *ids[start:stop], ord("]")]
        texts.append(BYTES.decode(ids).replace(END, "|"))
    return texts


@pytest.mark.parametrize(
    "record",
    [
        PLAIN,
        PLAIN | {"prompt": "A summary", "id": 7, "tools": None},
        {"prompt": "Hé?", "completion": "Yes"},
        {"Prompt": [user("Hé?")], "Completion": [assistant("Yes")]},
        {"conversations": [{"from": "human", "value": "Hé?"}, {"from": "gpt", "value": "Yes"}]},
        {"messages": json.dumps(PLAIN["messages"])},
        {"messages": [user([{"type": "text", "text": "Hé"}, {"type": "text", "text": "?"}]), assistant("Yes")]},
        {"messages": [{"role": "User", "content": "Hé?", "tool_calls": float("nan")}, assistant("Yes", tool_calls=[])]},
        {"messages": [*PLAIN["messages"], user("Unanswered")]},
    ],
)
def test_layouts_give_one_result(tmp_path, record):
    assert shown(jsonl(tmp_path / "a.jsonl", [record])) == ["User:\nHé?|Assistant:\n[Yes|]"]


def test_only_some_assistant_turns_are_answers(tmp_path):
    records = [
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": "d"},
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]},
        {"messages": [assistant("b"), user("c"), assistant("d")]},
        {"system": "s", "prompt": "c", "completion": "d"},
    ]
    last = "User:\nc|Assistant:\n[d|]"
    expected = [*[f"User:\na|Assistant:\nb|{last}"] * 2, f"Assistant:\nb|{last}", f"System:\ns|{last}"]
    assert shown(jsonl(tmp_path / "a.jsonl", records)) == expected


def test_tool_calls_are_read_in_the_layouts_of_openai_and_sharegpt(tmp_path):
    as_text = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    openai = [AGENT["messages"][0], assistant(None, tool_calls=[as_text]), *AGENT["messages"][2:]]
    turns = [("human", "Go"), ("function_call", json.dumps(CALL["function"])), ("observation", "Snow"), ("gpt", "Ok")]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps(TOOLS)}
    records = [AGENT | {"tools": TOOLS}, {"messages": openai, "tools": TOOLS}, sharegpt]
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'
    expected = f"Tools:\n{json.dumps(TOOLS)}|User:\nGo|Assistant:\n[{call}|]Tool:\nSnow|Assistant:\n[Ok|]"
    assert shown(jsonl(tmp_path / "a.jsonl", records)) == [expected] * 3


def test_file_formats_give_one_result(tmp_path, write, small_blocks):
    records = [PLAIN, AGENT, {"messages": [user("Add"), assistant("", tool_calls=[OTHER_CALL])]}]
    lines = jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist([record | {"image": b"\xff"} for record in records]), tmp_path / "a.parquet")
    others = [
        tmp_path / "a.parquet",
        write("b.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes())),
        write("a.jsonl.gz", gzip.compress(lines.read_bytes())),
        write("a.json", json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")),
    ]
    assert [shown(path) for path in others] == [shown(lines)] * 4
    with pytest.warns(UserWarning, match="the repeat is left out"):
        assert shown([lines, others[2]]) == shown(lines)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "a", "input": "", "output": "b"}, "Alpaca's layout"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
        ({"text": "a"}, "data.format=text"),
        (PLAIN["messages"], "under the key messages"),
        ({"prompt": "a", "completion": None}, r"'completion' \(null\)"),
        ({"messages": [user("a")]}, "no assistant turn"),
        ({"messages": ["a", "b"]}, "where objects or their JSON should be"),
        ({"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "the role 'asistant'"),
        ({"messages": [user("a"), {"role": "assistant", "text": "b"}]}, "has no content"),
        ({"messages": [user([{"type": "image", "url": "a"}]), assistant("b")]}, "a list of text parts"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"function": {}}])]}, "tool call has no name"),
        ({"prompt": "a", "completion": "\ud800"}, "surrogates"),
        ({"prompt": "a", "completion": "\ufdd0\x000\x00\ufdd0"}, "noncharacter"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, cause):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 2: .*{cause}"):
        shown(jsonl(tmp_path / "a.jsonl", [PLAIN, record]))


def test_chat_records_without_the_setting_are_told_of_it(tmp_path, prepare):
    pq.write_table(pa.Table.from_pylist([{"prompt": "a", "completion": "b"}]), tmp_path / "a.parquet")
    lines = jsonl(tmp_path / "a.jsonl", [PLAIN])
    for path, options in ((lines, {}), (tmp_path / "a.parquet", {}), (lines, {"text_field": "messages"})):
        with pytest.raises(UsageError, match=r"set data\.format=chat"):
            prepare(path, **options)
    with pytest.warns(UserWarning, match=r"set data\.format=chat"):
        prepare(jsonl(tmp_path / "unnamed", [PLAIN]))


def test_other_files_are_no_chat_records(write):
    with pytest.raises(UsageError, match=r"a\.csv is not named as a file of chat records"):
        shown(write("a.csv", "prompt,completion\na,b\n"))
