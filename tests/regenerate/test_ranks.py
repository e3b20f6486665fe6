import json
from pathlib import Path

import pytest

from draftsmith.errors import UserError
from draftsmith.recipe.yaml_file import load_recipe
from draftsmith.regenerate.backlog import read_backlog, write_backlog
from draftsmith.regenerate.regeneration import regenerate
from tests import tiny
from tests.distributed import launch

SCRIPT = Path(__file__).with_name("rank.py")
ROWS = [{"turns": ["Why? " * number] * (1 + number % 3)} for number in range(1, 13)] + [
    {"prompt": "x" * 999}
] * 4


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    tree = {
        "target": {"model": str(tiny.save_target(tmp_path / "target", eos_token_id=list(range(200, 272))))},
        "data": {"train": str(tmp_path / "chats.jsonl"), "max_length": 500},
        "regenerate": {"max_new_tokens": 30, "batch_size": 2, "temperature": 1.0},
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(tree))
    return tmp_path / "recipe.yaml"


@pytest.fixture
def alone(recipe, tmp_path):
    return regenerate(load_recipe(recipe, [f"output_dir={tmp_path / 'alone'}"]))


def test_two_ranks_write_what_one_writes(recipe, alone, tmp_path):
    launch.run(2, SCRIPT, recipe, 0, log=tmp_path / "log")
    assert (tmp_path / "run/regenerated.jsonl").read_bytes() == Path(alone["file"]).read_bytes()
    log = (tmp_path / "log").read_text()
    assert log.count('"generated"') == 1 and not list(tmp_path.glob("run/.*.work"))
    summary, _ = json.JSONDecoder().raw_decode(log, log.rindex("{", 0, log.index('"file"')))
    assert all(summary[key] == alone[key] for key in ("rows", "generated", "answers", "tokens", "cut"))
    assert [entry["count"] for entry in summary["dropped"].values()] == [4]


def test_a_death_on_another_node_ends_the_job_and_loses_no_answer(recipe, alone, tmp_path):
    with launch.torchrun(2, SCRIPT, recipe, 3, log=tmp_path / "log", nodes=2) as agents:
        assert launch.finish(agents) == 1
    assert "Rank 1 has died" in (tmp_path / "log").read_text()
    (part,) = tmp_path.glob("run/.*.work/*/rank-1")
    own = (tmp_path / "run/regenerated.jsonl").read_bytes().count(b"\n")
    with part.open("ab") as file:
        file.write(b'{"regenerated": {"ke')
    with pytest.raises(UserError, match=r"regenerate\.temperature"):
        regenerate(load_recipe(recipe, ["regenerate.temperature=0.5"]))
    assert regenerate(load_recipe(recipe))["resumed"] == own + 3
    assert (tmp_path / "run/regenerated.jsonl").read_bytes() == Path(alone["file"]).read_bytes()


def test_chats_with_the_most_turns_are_taken_first(tmp_path):
    with pytest.raises(UserError, match="shared storage"):
        read_backlog(tmp_path, iter([0]))
    write_backlog(
        tmp_path, [{"outline": [None] * turns, "key": key} for key, turns in enumerate([1, 3, 1, 2])]
    )
    assert [chat["key"] for chat in read_backlog(tmp_path, iter(range(9)))] == [1, 3, 0, 2]
