"""The model card of an export. It is published, so it holds no local path."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from draftsmith.engines.advice import serve_commands, serve_notes, serving_problems
from draftsmith.engines.registry import RUNTIME_NAMES
from draftsmith.models.config import DraftConfig
from draftsmith.target.info import TargetInfo, target_architecture
from draftsmith.target.lora import is_at_hand


def model_card(config: DraftConfig, target: TargetInfo, parameters: int, facts: Mapping[str, object]) -> str:
    metadata: dict[str, object] = {"tags": ["speculative-decoding", config.algorithm, "draftsmith"]}
    placeholders = "`DRAFT` stands for this folder or its Hub id"
    if is_hub_id(target.name):
        metadata["base_model"] = title = target_name = target.name
    else:
        title, target_name = f"a {target_architecture(target)} model", "TARGET"
        placeholders += ", and `TARGET` for the model that the draft was made for"
    rows = {
        "Parameters": f"{parameters:,}",
        "Layers": config.layers,
        "Tokens drafted per round": config.depth,
        "Aux layers (their input hidden states are read; counted from 0)": ", ".join(
            map(str, config.aux_layers)
        )
        or "None; it reads the final state",
        "Draft vocabulary": f"{config.draft_vocab_size:,} of {config.vocab_size:,} tokens",
        **facts,
    }
    lines = [
        f"---\n{yaml.safe_dump(metadata)}---\n",
        f"# {config.title} draft for {_cell(title)}\n",
        "A draft model for speculative decoding, exported by Draftsmith. It runs only beside its target.\n",
        "| | |\n|---|---|",
        *(f"| {_cell(name)} | {_cell(value)} |" for name, value in rows.items()),
        f"\n## Serving\n\n{placeholders}.\n",
    ]
    notes = serve_notes(config, target)
    for engine, command in serve_commands("DRAFT", config, target, target_name).items():
        lines.append(f"### {RUNTIME_NAMES[engine]}\n\n{_cell(notes[engine])}\n\n```sh\n{command}\n```\n")
    for engine, problems in serving_problems(config, target).items():
        if problems:
            lines.append(f"### {RUNTIME_NAMES[engine]}\n\n{_cell(' '.join(problems))}\n")
    return "\n".join(lines).rstrip() + "\n"


def is_hub_id(name: str) -> bool:
    """Of a model that has been read. A folder that has gone since then can look just like an id."""
    return not Path(name).expanduser().exists() and is_at_hand(name)


def _cell(value: object) -> str:
    return " ".join(str(value).split()).replace("|", r"\|").replace("<", "&lt;")
