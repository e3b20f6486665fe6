"""Chats and prompts as people save them give the tokens of clean ones, or are named with the cause."""

import gzip
import json
import logging

import pytest

from draftsmith.data.corpus import prepare
from draftsmith.data.template import load_template
from draftsmith.errors import UserError
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.recipe.schema import Recipe, TargetSection
from tests import tiny
from tests.data import chats
from tests.data.chats import WEATHER, assistant, calling, outside_data, result, system, user, write_lines

TEMPLATE = chats.PLAIN.replace("<|start|>", "<|im_start|>").replace("<|end|>", "<|im_end|>")
SCRIPTS = "Привет, 漢字, مرحبا, 👩\u200d🔬, é and e\u0301,\u00a0\u2028\x85"
CLEAN = [
    {"messages": [system("Be brief"), user("What is 6 x 7?"), assistant("42")]},
    {"messages": [user(SCRIPTS), assistant(SCRIPTS)]},
    {
        "messages": [user("Weather?"), calling("Oslo"), result('{"c": 3}'), assistant("Cold")],
        "tools": [WEATHER],
    },
]
NAN = float("nan")


def lines(rows, **options):
    return "".join(json.dumps(row, **{"ensure_ascii": False} | options) + "\n" for row in rows)


def with_messages(change):
    return [row | {"messages": [message | change(message) for message in row["messages"]]} for row in CLEAN]


def as_parts(message):
    text = message["content"]
    return {"content": [{"type": "text", "text": part, "image_url": None} for part in (text[:2], text[2:])]}


def with_gaps(gap):
    rows = with_messages(
        lambda m: {key: m.get(key, gap) for key in ("name", "tool_calls", "reasoning_content")}
    )
    rows[1]["messages"].insert(0, system(gap))
    rows[2]["messages"][1]["content"] = gap
    return [dict.fromkeys(["system", "tools", "image", "prompt", "input_ids"], gap) | row for row in rows]


SAVED = {
    "byte-order mark and CRLF": "\ufeff" + lines(CLEAN).replace("\n", "\r\n"),
    "files joined end to end": "".join("\ufeff" + lines([row]) for row in CLEAN),
    "blank lines": "\n" + lines(CLEAN).replace("\n", "\n \n"),
    "an array": json.dumps(CLEAN, indent=1),
    "escapes": lines(CLEAN, ensure_ascii=True),
    "roles in capitals": lines(with_messages(lambda message: {"role": message["role"].upper()})),
    "content in parts": lines(with_messages(as_parts)),
    "null fields": lines(with_gaps(None)),
    "gaps from pandas": lines(with_gaps(NAN)),
    "arguments as text": lines(CLEAN).replace('{"city": "Oslo"}', json.dumps('{"city":"Oslo"}')),
    "types that vary": lines(
        [
            {"id": 1, "system": "Be brief", "question": "What is 6 x 7?", "answer": 42, "tools": ""},
            {"id": "b", "messages": json.dumps(CLEAN[1]["messages"]), "tools": [], "turns": 1},
            {
                "id": [3],
                "conversations": [user("Weather?"), calling("Oslo"), result({"c": 3}), assistant(["Cold"])],
                "tools": json.dumps(WEATHER),
            },
        ]
    ),
}


@pytest.fixture
def prepared(tiny_target, tmp_path):
    def make(source, template=TEMPLATE, **data):
        (tmp_path / "chat.jinja").write_text(template, "utf-8")
        data |= {"train": str(source), "chat_template": tmp_path / "chat.jinja"}
        return prepare(Recipe(target={"model": tiny_target}, data=data, output_dir=tmp_path / "run"))

    return make


@pytest.mark.parametrize("way", SAVED)
def test_the_tokens_and_prompts_are_those_of_the_clean_file(way, prepared, tmp_path):
    folder = tmp_path / "Données [v2] (copy)"
    folder.mkdir()
    (folder / "my chats.JSONL.gz").write_bytes(gzip.compress(SAVED[way].encode()))
    corpus, tokenizer = prepared(folder / "*.gz"), tiny.make_tokenizer(TEMPLATE)
    tools = [{"type": "function", "function": WEATHER}]
    assert [corpus.tokens(index).tolist() for index in range(len(corpus.lengths))] == [
        tokenizer.apply_chat_template(row["messages"], tools if "tools" in row else None)["input_ids"][:-1]
        for row in CLEAN
    ]
    prompts = read_prompts([str(folder)])
    assert [prompt.messages for prompt in prompts] == [row["messages"] for row in CLEAN]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user([{"type": "text", "text": "Q"}, {"type": "image"}]), assistant("A")]},
        {"messages": [user([{"type": "input_image", "file_id": "1"}]), assistant("A")]},
        {"messages": [user([{"text": "Q", "image": "a.png"}]), assistant("A")]},
        {"messages": [user("Q") | {"images": ["a.png"]}, assistant("A")]},
        {"messages": [user("Q"), calling("Oslo"), result({"type": "image_url", "url": "a"}), assistant("A")]},
        {"messages": [user("Q"), calling("Oslo"), result([{"type": "input_image"}]), assistant("A")]},
        {"conversations": [user("<image>Q"), assistant("A")], "image": "a.png"},
        {"prompt": "Q", "response": "A", "Image_Path": "a.png"},
        {"input_ids": [1, 2, 3], "pixel_values": [[0.5]]},
    ],
)
def test_a_row_with_an_image_is_refused_by_its_line(row, prepared, tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [CLEAN[0], row])
    summary = prepared(path).summary
    ((reason, entry),) = summary["reasons"].items()
    assert "image" in reason and entry["places"] == [f"{path}:2"] and summary["samples"] == 1


def test_an_option_that_would_do_nothing_is_named(tiny_target, tmp_path, caplog):
    (tmp_path / "chat.jinja").write_text(chats.THINKS)

    def load(options):
        return load_template(TargetSection(model=tiny_target), tmp_path / "chat.jinja", options)

    with caplog.at_level(logging.WARNING):
        load({"enable_thinking": False})
        assert not caplog.text
        load({"thinking": False, "enable_thinking:false": None})  # YAML needs a space after the colon
    assert "'thinking'" in caplog.text and "'enable_thinking:false'" in caplog.text
    with pytest.raises(UserError, match="enable_thinking is the text 'False'"):
        load({"enable_thinking": "False"})


@pytest.mark.parametrize("name", ["openai-function-calls.jsonl", "sharegpt-function-calls.jsonl"])
@pytest.mark.parametrize("origin", chats.ORIGINS)
def test_function_calls_are_prepared(origin, name, prepared, tmp_path):
    path = (chats.write_function_calls(tmp_path) if origin == "ours" else outside_data("formats")) / name
    rows = len(path.read_bytes().splitlines())
    summary = prepared(path).summary
    assert (summary["rows"], summary["without_tool_calls"]) == (rows, 0)
    assert set(summary["reasons"]) <= {"no answer is left within data.max_length"}
    assert summary["dropped"] <= rows // 100
