"""A plan as text."""

import math
from typing import Any

from draftsmith.host import format_size
from draftsmith.plan.machine import USABLE_SHARE
from draftsmith.wording import count

LABELS = {
    "weights": "Draft weights",
    "masters": "Master weights",
    "moments": "Optimiser state",
    "frozen": "Frozen embedding and head",
    "target_dense": "Target, dense weights",
    "target_experts": "Target, routed experts",
    "features": "Hidden states in use",
    "prefetched": "Prefetched hidden states",
    "transport": "Transport buffers",
    "tile": "Tile activations",
    "chunk": "Loss chunk, or tile's backward pass",
    "prefill": "Target's prefill (between the draft's packs)",
    "dense": "Dense weights",
    "experts": "Routed experts",
    "rdma": "RDMA",
    "gpu": "GPU",
    "feature_tier": "Hidden states kept for later epochs",
}
STAGES = {
    "regeneration": "Regeneration",
    "prefill": "Target's prefill",
    "draft": "Draft",
    "optimizer": "Optimiser",
    "total": "Whole job",
    "prefill_without_reuse": "Target's prefill, with no reuse",
    "total_without_reuse": "Whole job, with no reuse",
}


def format_plan(plan: dict[str, Any]) -> str:
    devices = f"{plan['gpus']} x {plan['device']}" if plan["gpus"] else "this CPU"
    memory = plan["memory"] | {"peak": plan["peak_bytes"]}
    sizes = " ".join(f"train.{key}={size}" for key, size in memory.pop("sizes").items())
    machine = [f"{_label(key):13}{text}" for key, text in plan["environment"].items()]
    shortfall = f"It does not fit in {USABLE_SHARE:.0%} of the memory. {plan['remedy']}"
    blocks = [
        f"A {plan['draft_parameters'] / 1e6:,.1f}M {plan['algorithm']} draft "
        f"({plan['trained_parameters'] / 1e6:,.1f}M trained) for a "
        f"{plan['target_parameters'] / 1e9:,.2f}B target, on {devices} with "
        f"{format_size(plan['device_bytes'])}.\n"
        f"Trainers: {plan['trainers']}. GPUs for engines: {plan['engine_gpus']}.",
        _table(f"Memory of each trainer, with {sizes}", memory),
        _table("Memory of the engine's fullest GPU", plan["engine_memory"] or {}),
        _table("Host memory of the first node", plan["host_bytes"]),
        _table("Disk", plan["disk_bytes"]),
        "\n".join(_pace(plan)),
        _stages(plan),
        "\n  ".join(["This machine", *machine]),
        "\n".join(f"Assumed: {note}" for note in plan["assumptions"]),
        "\n".join(f"Warning: {warning}" for warning in plan["warnings"]),
        "It fits." if plan["fits"] else shortfall,
    ]
    return "\n\n".join(block for block in blocks if block)


def _pace(plan: dict[str, Any]) -> list[str]:
    lines = [
        f"The run has {count(plan['steps'], 'step')} of about {plan['tokens_per_step']:,} tokens, "
        f"{plan['tokens']:,} in all.",
        f"The data has {plan['data_tokens']:,} tokens, {plan['distinct_data_tokens']:,} of them distinct.",
        f"Hidden states are {format_size(plan['feature_bytes_per_token'])} a token.",
    ]
    if plan["feed_bytes_per_s"]:
        lines[-1] += f" Trainers never wait if fed {format_size(plan['feed_bytes_per_s'])}/s in all."
    if split := plan["split"]:
        keys = " ".join(f"engine.{key}={value}".lower() for key, value in split["engine"].items())
        lines.append(
            f"With an engine, the balanced split is {split['trainers']} training and the rest for "
            f"{keys}: {split['tokens_per_s']:,.0f} tokens/s."
        )
    return lines


def _stages(plan: dict[str, Any]) -> str:
    rows = ["Estimated time, not measured"]
    for key, stage in plan["stages"].items():
        if stage["seconds"]:
            hours = f"{stage['gpu_hours']:12,.2f} GPU-hours" if plan["gpus"] else ""
            rows.append(f"{STAGES[key]:44}{_duration(stage['seconds']):>14}{hours}")
    return "\n  ".join([*rows, *(f"Assumed: {note}" for note in plan["time_assumptions"])])


def _duration(seconds: float) -> str:
    if seconds < 90:
        return count(math.ceil(seconds), "second")
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} hours"


def _table(title: str, sizes: dict[str, int]) -> str:
    rows = [f"{_label(key):46}{format_size(size):>12}" for key, size in sizes.items() if size]
    return "\n  ".join([title, *rows]) if rows else ""


def _label(key: str) -> str:
    return LABELS.get(key) or key.replace("_", " ").capitalize()
