import gzip
import json
import tracemalloc

import pytest

from draftsmith.data.rows import UnusableRow, parse_row
from draftsmith.data.sources import read_rows
from draftsmith.data.values import MAX_ROW_CHARACTERS
from draftsmith.errors import UserError
from tests.data.chats import assistant, calling, numbered, user, write_lines

ROWS = [*numbered(2), {"messages": [user("漢字\u2028, ] é"), assistant("x" * 200_000)]}, *numbered(2, "more")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def values(*paths, **options):
    return [row.value for row in read_rows([str(path) for path in paths], **options)]


@pytest.mark.parametrize("name", ["my chats [1].jsonl", "chats.json.gz"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n"),
        "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
        json.dumps(ROWS),
        "\ufeff\n" + json.dumps(ROWS, indent=2) + "\n",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["lines", "windows", "blank lines", "array", "indented array", "indented objects"],
)
def test_ways_to_save_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert values(tmp_path / name) == ROWS


def test_parquet_adds_no_arguments_to_calls(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    rows = [{"messages": [user("Q"), calling("Oslo")]}, {"messages": [user("Q"), calling("Lima")]}]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"]["days"] = 2
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    assert values(tmp_path / "chats.parquet") == rows

    (tmp_path / "chats.parquet").write_text("not Parquet")
    with pytest.raises(UserError, match=r"Cannot read .*chats\.parquet"):
        values(tmp_path / "chats.parquet")


def test_hub_ids_name_a_config_and_a_split(monkeypatch):
    datasets = pytest.importorskip("datasets")
    asked = []

    def load_dataset(name, config, split):
        asked.append((name, config, split))
        return datasets.Dataset.from_list(numbered(2))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert values("owner/name", "hf://owner/name.json:main@test[:5]") == numbered(2) * 2
    assert asked == [("owner/name", None, "train"), ("owner/name.json", "main", "test[:5]")]


def test_folders_and_globs(tmp_path):
    for name, row in zip(["a.jsonl", "sub/b.jsonl", ".cache/c.jsonl", "README.md"], ROWS, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, [row])
    assert values(tmp_path) == values(tmp_path / "**/*.jsonl") == ROWS[:2]


@pytest.mark.parametrize(
    "source",
    ["chats", "chats.jsonl", "dat/chats.jsonl", "data/chts", "data/*", "/no/such", "~nobody1/a.jsonl"],
)
def test_a_mistyped_path_is_refused_before_reading_and_never_sent_to_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match="No file or folder matches"):
        read_rows([write_lines(tmp_path / "good.jsonl", ROWS), source])


def test_a_bad_line_costs_only_itself(tmp_path):
    good, deep = b'{"text": "fine"}', b'{"text": "a", "b": %s%s}'
    lines = [
        good,
        b"",
        b'{"text": ',
        b'{"text": "caf\xe9"}',
        deep % (b"[" * 70, b"]" * 70),
        b"[" * 200_000,
        good,
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    outcomes = {}
    for row in read_rows([str(tmp_path)]):
        try:
            outcomes[row.number] = parse_row(row.value).text
        except UnusableRow as problem:
            outcomes[row.number] = problem.reason
    assert outcomes == {
        1: "fine",
        3: "not valid JSON in UTF-8",
        4: "text is not valid UTF-8",
        5: "nested more than 64 deep",
        6: "nested more than 64 deep",
        7: "fine",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, {"text"', "row 2 is cut short"),
        ("a.json", b'[{"text": "a"}', "row 2 is cut short"),
        ("a.jsonl.gz", gzip.compress(json.dumps(numbered(99)).encode())[:-30], "Cannot read"),
        ("a.json", b'[{"text": "a"}, ' + b"[" * 200_000, "row 2 is nested more than 64 deep"),
    ],
    ids=["cut row", "unclosed array", "cut gzip", "deep item"],
)
def test_broken_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        values(tmp_path / name)


@pytest.mark.parametrize(("opening", "place"), [('{"text": "a"}\n', "line 2"), ('[{"text": "a"},', "row 2")])
def test_an_oversized_row_is_refused_without_reading_the_rest(tmp_path, opening, place):
    too_long = gzip.compress(f'{opening}{{"text": "'.encode() + b"x" * (MAX_ROW_CHARACTERS + 200_000), 1)
    (tmp_path / "a.json.gz").write_bytes(too_long + b"damage that is never reached")
    with pytest.raises(UserError, match=f"{place} is longer than 16,777,216 characters"):
        values(tmp_path)


def test_an_oversized_parquet_row_costs_only_itself(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    parquet.write_table(pyarrow.table({"text": ["x" * MAX_ROW_CHARACTERS, "fine"]}), tmp_path / "a.parquet")
    too_long, fine = values(tmp_path)
    assert too_long.reason == "longer than 16,777,216 characters" and fine == {"text": "fine"}


def test_an_empty_name_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(UserError, match="is empty"):
        read_rows([""])


def test_an_array_streams(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 5000}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_rows([str(tmp_path)]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000 and peak < 1_000_000


def test_max_rows_draws_from_every_source_whatever_the_order(tmp_path):
    first, second = numbered(100, "first"), numbered(100, "second")
    paths = write_lines(tmp_path / "a.jsonl", first), write_lines(tmp_path / "b.jsonl", second)
    drawn = values(*paths, max_rows=50)
    assert sum(row in first for row in drawn) == sum(row in second for row in drawn) == 25
    assert drawn[:25] != first[:25]
    assert values(*paths, max_rows=500) == first + second

    write_lines(tmp_path / "a.jsonl", first[::-1])
    assert values(*paths, max_rows=50) == drawn[:25][::-1] + drawn[25:]
    more = values(*paths, max_rows=80)
    assert all(row in more for row in drawn)
