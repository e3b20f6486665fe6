"""Small whole runs on the tiny target."""

import json
import random

import torch
import yaml
from safetensors.torch import load_file

from draftsmith.recipe.yaml_file import load_recipe

WORDS = ["red", "green", "blue", "one", "two", "three", "cat", "dog"]


def write_chats(path, count=24, seed=0):
    """Each answer repeats its question, so there is something to learn."""
    generator, lines = random.Random(seed), []
    for _ in range(count):
        text = " ".join(generator.choices(WORDS, k=generator.randint(1, 6)))
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": f"You said {text}."}]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines))
    return path


def write_recipe(folder, target):
    """An epoch is five steps, and three chats are held out."""
    recipe = {
        "target": {"model": target},
        "draft": {"depth": 3},
        "data": {"train": str(write_chats(folder / "chats.jsonl")), "validation_fraction": 0.125},
        "train": {"max_steps": 10, "tokens_per_step": 240, "pack_tokens": 160, "anchors": 12, "log_every": 1},
        "output_dir": str(folder / "run"),
    }
    (folder / "recipe.yml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yml"


def recipe_with(path, *overrides):
    return load_recipe(path, [str(override) for override in overrides])


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def masters_of(run):
    """The newest checkpoint's weights, joined from its shards."""
    shards = [load_file(path) for path in sorted(max((run / "checkpoints").iterdir()).glob("*.safetensors"))]
    return {key: torch.cat([shard[key] for shard in shards]) for key in shards[0] if key.endswith("/master")}
