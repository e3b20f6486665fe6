"""Spreadsheets, text files of prompts, `data.fields`, and which files of a folder are read."""

import gzip
import json

import pandas
import pytest

from draftsmith.data.corpus import prepare
from draftsmith.data.rows import Tokens, parse_row
from draftsmith.data.show import describe_rows
from draftsmith.data.sources import read_rows
from draftsmith.data.values import MAX_ROW_CHARACTERS
from draftsmith.errors import UserError
from tests.data import forms
from tests.data.chats import assistant, user, write_lines

ROWS = [
    {"prompt": 'Say "hi", then; stop\tnow', "response": "Två\nlines"},
    {"prompt": "007", "response": "NA"},
    {"prompt": "Unanswered"},
]


def table(**options):
    return pandas.DataFrame(ROWS).to_csv(**{"index": False} | options)


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.value for row in read_rows([str(path)])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("a.CSV", table().replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "sep=;\n" + table(sep=";", quoting=1)),
        ("a.tsv", table(sep="\t")),
        ("a.csv.gz", gzip.compress(table(index=True).encode(), mtime=0)),
        ("a.csv", "Our prompts,\n,\n" + table(header=[" Prompt", "RESPONSE "]) + ",\n\nprompt,response\n"),
        ("a.txt", "".join(json.dumps(row) + "\n" for row in ROWS)),
    ],
    ids=[
        "plain",
        "excel",
        "semicolons",
        "tabs",
        "gzip with an index",
        "title and gaps",
        "JSON by another name",
    ],
)
def test_tables_as_spreadsheets_save_them(name, content, tmp_path):
    assert read(tmp_path / name, content) == ROWS


def test_a_table_of_logs(tmp_path):
    pairs = [forms.chat_pair(*exchange) for exchange in forms.exchanges([forms.conversation(1)])]
    [row] = read(tmp_path / "a.csv", pandas.DataFrame(pairs).map(json.dumps).assign(status=200).to_csv())
    assert parse_row(row).messages == forms.conversation(1)


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    rows = read(tmp_path / "a.txt", '\ufeff[Urgent] a, "b"\r\n\r\n{x} c\r\n')
    assert rows == [{"prompt": '[Urgent] a, "b"'}, {"prompt": "{x} c"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table().encode("cp1252"), "line 2 is not UTF-8"),
        ("a.txt", "Hello".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.csv", table(header=["Frage", "Antwort"]), "no header .* 'Frage,Antwort'.* data.fields"),
        ("a.csv", table(header=["prompt", "Prompt"]), "two columns are named 'prompt'"),
        ("a.csv", 'prompt\nfine\n"open\nmore\n', "row at line 3 do not pair up"),
        ("a.csv", 'prompt\n"' + ("x" * 1023 + "\n") * (MAX_ROW_CHARACTERS // 1024), "line 2 is longer than"),
        ("a.txt", "x" * (MAX_ROW_CHARACTERS + 1), "line 1 is longer than"),
    ],
    ids=range(7),
)
def test_an_ambiguous_file_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


def test_a_separator_outside_quotes_costs_its_row(tmp_path):
    bad, good = read(tmp_path / "a.csv", "prompt\nWell, why?\nWhy?\n")
    assert "more cells" in bad.reason and good == {"prompt": "Why?"}


@pytest.mark.parametrize("pattern", ["data", "data/*"])
def test_files_beside_the_data_are_skipped_and_named(pattern, recipe_for, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "LICENSE.txt").write_text("Use it freely.\n")
    (folder / "sample.csv").write_text(table())
    recipe = recipe_for(train=str(tmp_path / pattern))
    assert prepare(recipe).summary["rows"] == 3  # the table is all the data there is
    write_lines(folder / "chats.jsonl", [{"about": "the table"}])
    with pytest.raises(UserError, match=r"no usable rows .* skipped: .*sample\.csv"):
        prepare(recipe)
    write_lines(folder / "chats.jsonl", ROWS[:1])
    summary = prepare(recipe).summary
    assert summary["rows"] == 1
    assert describe_rows(summary)[0].startswith(
        f"2 files were skipped: {folder}/LICENSE.txt, {folder}/sample.csv."
    )
    assert [row.value for row in read_rows([f"{folder}/*.txt"])] == [{"prompt": "Use it freely."}]


def test_fields_are_found_by_path(recipe_for, tmp_path):
    clean = prepare(recipe_for([{"messages": [user("Why?"), assistant("So.")]}])).fingerprint
    (tmp_path / "a.csv").write_text("Nr.;Die Frage;Antw.\n1;Why?;So.\n")
    nested = {"messages": "no", "in": json.dumps({"q": "Why?"}), "out": [{"text": "No."}, {"text": "So."}]}
    turns = {
        "log": {"turns": [{"who": "user", "said": {"text": "Why?"}}, {"who": "bot", "said": {"text": "So."}}]}
    }
    for rows, data in [
        (None, {"train": str(tmp_path / "a.csv"), "fields": {"prompt": "Die Frage", "response": "Antw."}}),
        ([nested], {"fields": {"prompt": "in.q", "response": "out[-1].text"}}),
        ([turns], {"fields": {"messages": "log.turns", "role": "who", "content": "said.text"}}),
    ]:
        assert prepare(recipe_for(rows, **data)).fingerprint == clean
    assert (
        prepare(recipe_for([nested], fields={"prompt": "in.q", "response": "out.0.text"})).fingerprint
        != clean
    )
    with pytest.raises(
        UserError, match=r"data\.fields\.system is 'sys', which no row .* has messages, in, out"
    ):
        prepare(recipe_for([nested], fields={"prompt": "in.q", "response": "out.0.text", "system": "sys"}))


@pytest.mark.parametrize(
    "columns",
    [
        {"assistant_masks": [0, 0, 1, 1, 0]},
        {"completion_mask": [0, 0, 1, 1, 1]},
        {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [True, False, True, True, False]},
        {"labels": [-100, -100, 7, 8, -100]},
        {"loss_mask": "[0, 0, 1, 1, 1]"},
    ],
)
def test_other_trainers_masks_are_obeyed_and_padding_is_removed(columns):
    row = {"input_ids": [0, 6, 7, 8, 0], "attention_mask": [0, 1, 1, 1, 0], **columns}
    assert parse_row(row) == Tokens([6, 7, 8], [False, True, True])
