"""The model card of an export."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from draftsmith.models.config import DraftConfig
from draftsmith.models.formats.serving import ENGINE_NAMES, serve_commands, serving_problems
from draftsmith.spec import TargetInfo

TITLES = {"eagle3": "Eagle3", "dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}


def model_card(config: DraftConfig, target: TargetInfo, parameters: int, facts: Mapping[str, object]) -> str:
    metadata: dict[str, object] = {"tags": ["speculative-decoding", config.algorithm, "draftsmith"]}
    if not Path(target.name).exists():  # the Hub refuses a card whose base model is not one of its ids
        metadata["base_model"] = target.name
    rows = {
        "Parameters": f"{parameters:,}",
        "Layers": config.layers,
        "Tokens drafted per round": config.depth,
        "Target states read (entering these layers, from 0)": ", ".join(map(str, config.aux_layers)),
        "Draft vocabulary": f"{config.draft_vocab_size:,} of {config.vocab_size:,} tokens",
        **facts,
    }
    lines = [
        f"---\n{yaml.safe_dump(metadata)}---\n",
        f"# {TITLES[config.algorithm]} draft for {_cell(target.name)}\n",
        "A draft model for speculative decoding, exported by Draftsmith. It runs only beside its target.\n",
        "| | |\n|---|---|",
        *(f"| {_cell(name)} | {_cell(value)} |" for name, value in rows.items()),
        "\n## Serving\n\n`DRAFT` stands for this folder or its Hub id.\n",
    ]
    for engine, command in serve_commands("DRAFT", config, target).items():
        lines.append(f"{ENGINE_NAMES[engine]}:\n\n```sh\n{command}\n```\n")
    for problems in serving_problems(config, target).values():
        lines += [f"- {problem}" for problem in problems]
    return "\n".join(lines).rstrip() + "\n"


def _cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", r"\|").replace("<", "&lt;")
