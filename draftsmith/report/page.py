"""Gather what a folder holds, and fill in the page."""

import re
import shlex
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from draftsmith.atomic import write_whole
from draftsmith.engines.support import ENGINE_NAMES
from draftsmith.errors import printable
from draftsmith.recipe.schema import Recipe
from draftsmith.recipe.yaml_file import RUN_RECIPE, read_run_recipe
from draftsmith.report import results, verdict
from draftsmith.report.charts import chart
from draftsmith.report.history import read_history
from draftsmith.report.results import RESULTS, Result


def save_result(folder: Path, name: str, result: Result) -> Path:
    """Store the result of `eval` or `bench` as `<name>.json`, and return the rewritten page."""
    results.check_folder(folder, name)
    with results.writing(folder):
        results.write_result(folder, name, result)
    return write_report(folder)


def write_report(folder: Path, serve_commands: dict[str, str] | None = None) -> Path:
    """`serve_commands`, by engine, are shown unless a result has its own."""
    results.check_folder(folder)
    environment = Environment(
        loader=PackageLoader("draftsmith.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(chart=chart, outcome=verdict.outcome, pieces=pieces, engine_names=ENGINE_NAMES)
    with results.writing(folder):
        page = environment.get_template("page.html").render(_gather(folder, serve_commands))
        write_whole(folder / results.PAGE, page.encode())
    return folder / results.PAGE


def _gather(folder: Path, serve_commands: dict[str, str] | None) -> dict[str, Any]:
    recipe = read_run_recipe(folder)
    stored = {name: result for name in RESULTS if (result := results.read_result(folder, name))}
    # The page is about the run's export. Elsewhere, it is about the draft that was measured last.
    if recipe:
        target, draft = recipe.target.model, str(folder / "draft")
        draft_id = results.identify_draft(draft) if stored else None
        fingerprint = results.identify_target(target, draft) if stored else None
    elif stored:
        newest = max(stored.values(), key=lambda result: result["draftsmith"]["saved_at"])
        target, draft, draft_id = newest["target"], newest["draft"], newest["draftsmith"]["draft_id"]
        fingerprint = newest["draftsmith"].get("target_fingerprint")
    else:
        target, draft, draft_id, fingerprint = "MODEL", "DRAFT", None, None
    # Version 1 of a result has no fingerprint, and knows a draft on the Hub by its id alone.
    stamps = {name: result["draftsmith"] for name, result in stored.items()}
    other_draft = {name for name, stamp in stamps.items() if stamp["draft_id"] not in (draft_id, draft)}
    other_target = {
        name
        for name, stamp in stamps.items()
        if fingerprint and stamp.get("target_fingerprint") not in (None, fingerprint)
    }
    current = {name: result for name, result in stored.items() if name not in other_draft | other_target}
    evaluation, bench = current.get("eval"), current.get("bench")
    loads = verdict.loads(bench) if bench else []
    commands = dict(serve_commands or {})
    for result in current.values():  # `bench` comes last, since its commands hold what it found best
        commands |= result.get("serve_commands", {})
    if serve_commands is not None:  # an older result may have a command for an engine that cannot serve it
        commands = {engine: commands[engine] for engine in serve_commands}
    return {
        "target": target,
        "draft": draft,
        "recipe": recipe,
        "history": read_history(folder / "metrics.jsonl") if recipe else None,
        "evaluation": evaluation,
        "bench": bench,
        "loads": loads,
        "verdict": verdict.verdict(loads),
        "other_draft": other_draft,
        "other_target": other_target,
        "unreadable": {name for name in RESULTS if (folder / f"{name}.json").exists()} - stored.keys(),
        "arguments": _arguments(folder, target, draft, recipe),
        "serve_commands": commands,
    }


def _arguments(folder: Path, target: str, draft: str, recipe: Recipe | None) -> str:
    """Those with which `eval` and `bench` measure this draft, and report to this folder."""
    if recipe:
        return shlex.quote(str(folder / RUN_RECIPE))
    out = ["--out", str(folder)] * (folder != results.default_folder(draft))
    return shlex.join(["--target", target, "--draft", draft, "--prompts", "held-out.jsonl", *out])


def pieces(sample: dict[str, str]) -> list[tuple[str, bool]]:
    """The answer in stretches, and whether each was accepted."""
    stretches = re.finditer(r"(\^+)|[^^]+", sample["accepted"])
    return [(sample["answer"][found.start() : found.end()], bool(found[1])) for found in stretches]


def _printable(value: Any) -> Any:
    """Control characters in users' text would reorder the page, or act when a command is pasted."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
