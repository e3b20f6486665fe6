"""How `files/` and `losses.json` were made. Only commit 510bec5 can run this, so never write them again.

    git worktree add /tmp/released 510bec5
    PYTHONPATH=/tmp/released OMP_NUM_THREADS=1 python tests/released/make_files.py

Each of five runs was finished and exported at step 2, extended to step 8, and stopped by SIGTERM at step 4.
`losses.json` is what that commit logged when it resumed them. A sixth run is finished and measured.
"""

import json
import os
import shutil
import signal
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import yaml
from tests.train.helpers import metrics_of, write_chats

from draftsmith.cli import main
from draftsmith.models.dflash2 import DFlash2
from draftsmith.train.tracking import Tracker
from tests import tiny
from tests.bench.server import FaultyServer

HERE = Path(__file__).parent.resolve()
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
DRAFT = {"depth": 3, "layers": 1, "aux_layers": [1]}
TRAIN = {"max_steps": 8, "tokens_per_step": 160, "precision": "fp32", "log_every": 1, "keep_checkpoints": 1}
STOPPED = {
    "eagle3": {
        "draft": {"depth": 3, "vocab_size": 64},
        "data": {"regenerate": True},
        "regenerate": {"max_new_tokens": 12},
    },
    "dflash": {
        "draft": DRAFT | {"algorithm": "dflash"},
        "data": {"max_rows": 4},
        "engine": {"backend": "cache"},
    },
    "dspark": {
        "draft": DRAFT | {"algorithm": "dspark", "markov_rank": 2},
        "data": {"validation": "validation.jsonl"},
    },
    "dflash2": {"draft": {"init_from": "first-draft"}},
    "overlapping": {"draft": DRAFT | {"algorithm": "dflash"}, "data": {"validation": "overlapping.jsonl"}},
}
FINISHED = {"draft": DRAFT | {"algorithm": "dflash"}}


def run(*arguments, status=0):
    try:
        main(list(arguments))
    except SystemExit as stop:
        assert stop.code == status, stop.code


def write_recipe(name, sections):
    recipe = {"target": {"model": "target", "dtype": "float32"}, "train": TRAIN, "output_dir": name}
    data = {"train": "chats.jsonl", "validation_fraction": 0.25} | sections.get("data", {})
    Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe | sections | {"data": data}))


def make_first_draft():
    """The usual selector would take megabytes."""
    write_recipe("first", {"draft": DRAFT | {"algorithm": "dflash2"}})
    small = replace(DFlash2.defaults, config=DFlash2.defaults.config | {"selector_rank": 2})
    with patch.object(DFlash2, "defaults", small):
        run("train", "first.yaml")
    Path("first/draft").rename("first-draft")
    shutil.rmtree("first")
    Path("first.yaml").unlink()


def make_stopped_run(name):
    log = Tracker.log

    def log_and_stop(tracker, step, metrics):
        log(tracker, step, metrics)
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    write_recipe(name, STOPPED[name])
    if "engine" in STOPPED[name]:
        run("capture", f"{name}.yaml", "engine.backend=local")
    run("train", f"{name}.yaml", "train.max_steps=2")
    with patch.object(Tracker, "log", log_and_stop):
        run("train", f"{name}.yaml", status=128 + signal.SIGTERM)


def make_finished_run():
    write_recipe("finished", FINISHED)
    run("train", "finished.yaml")
    run("eval", "finished.yaml", "--max-new-tokens=6")
    urls = ["--baseline-url", FaultyServer("target").url, "--url", FaultyServer("target").url]
    run("bench", "finished.yaml", *urls, "--concurrency=3", "--max-new-tokens=3")


def resumed_losses(name):
    run("train", f"{name}.yaml")
    lines = metrics_of(Path(name))
    return {"train": [line["loss"] for line in lines], "validation": lines[-1]["validation"]["loss"]}


with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
    tiny.save_target("target", **SHAPE, **HEADS)
    write_chats(Path("chats.jsonl"), 12)
    write_chats(Path("validation.jsonl"), 2, seed=1)
    trained, unseen = (
        Path(name).read_text().splitlines(True) for name in ("chats.jsonl", "validation.jsonl")
    )
    Path("overlapping.jsonl").write_text("".join(trained[:2] + unseen[:1]))
    make_first_draft()
    for name in STOPPED:
        make_stopped_run(name)
    make_finished_run()

    shutil.copytree(".", HERE / "files", ignore=shutil.ignore_patterns("*.lock", "report.html"))
    chats = HERE / "files/eagle3/regenerated.jsonl"
    chats.write_text(chats.read_text().replace(os.path.realpath("target"), "TARGET_FOLDER"))
    losses = {name: resumed_losses(name) for name in STOPPED}
    (HERE / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")
