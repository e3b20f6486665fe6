"""What `eval` and `bench` measure: given option by option, or taken from a recipe and its run."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftsmith.data.corpus import prepare
from draftsmith.data.peers import find_peer_cache
from draftsmith.data.sources import read_rows
from draftsmith.data.tokenise import RowTokeniser
from draftsmith.errors import UserError
from draftsmith.files import write_whole
from draftsmith.recipe import Recipe, TargetSection
from draftsmith.recipe_file import parse_mapping, read_run_recipe, section_from_options
from draftsmith.report.files import writing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    target: TargetSection
    draft: str | None
    prompts: list[str]
    chat_template: Path | None
    template_options: dict[str, Any]


def choose_subject(
    recipe: Recipe | None,
    target: str | None,
    draft: str | None,
    prompts: list[str] | None,
    dtype: str | None,
    trust_remote_code: bool,
    chat_template: Path | None,
    template_options: str | None,
    needs_draft: bool = True,
) -> Subject:
    """An option that is given wins over the recipe."""
    given = {"model": target, "dtype": dtype, "trust_remote_code": trust_remote_code or None}
    options = parse_mapping("--template-options", template_options or "{}")
    if recipe is None:
        required = {"--target": target, "--draft": draft or not needs_draft, "--prompts": prompts}
        if missing := [name for name, value in required.items() if not value]:
            raise UserError(f"Give a recipe, or {' and '.join(missing)}.")
        section = section_from_options(TargetSection, **given)
        return Subject(section, draft, prompts or [], chat_template, options)

    export = recipe.output_dir / "draft"
    if not draft and export.is_dir():
        draft = str(export)
    if not draft and needs_draft:
        raise UserError(f"{export} does not exist yet. Run `draftsmith train` first, or give --draft.")
    keys = recipe.target.model_dump() | {key: value for key, value in given.items() if value is not None}
    trained = _as_trained(recipe)
    return Subject(
        section_from_options(TargetSection, **keys),
        draft,
        prompts or recipe.data.validation or trained.data.validation or [_write_held_out(trained)],
        chat_template or recipe.data.chat_template,
        recipe.data.template_options | options,
    )


def sampling_of(recipe: Recipe | None, **given: Any) -> dict[str, Any]:
    """The recipe's `regenerate` keys say how the user's server samples."""
    return {
        key: getattr(recipe.regenerate, key) if recipe and value is None else value
        for key, value in given.items()
    }


def _as_trained(recipe: Recipe) -> Recipe:
    """The run's own copy of the recipe has the overrides that it was trained with, which fixed the split."""
    if not (trained := read_run_recipe(recipe.output_dir)):
        return recipe
    trained.output_dir = recipe.output_dir
    for name, then, now in (
        ("target.model", trained.target.model, recipe.target.model),
        ("data.chat_template", trained.data.chat_template, recipe.data.chat_template),
        ("data.template_options", trained.data.template_options, recipe.data.template_options),
    ):
        if then != now:
            logger.warning("The run was trained with %s %s, and the recipe now says %s.", name, then, now)
    return trained


def _write_held_out(recipe: Recipe) -> str:
    """The corpus keeps tokens and row numbers, so the rows are found again by both."""
    corpus, data = prepare(recipe), recipe.data
    if not len(corpus.validation) or find_peer_cache(recipe):
        raise UserError("This run holds no chats out of training. Give --prompts.")
    numbers = set(corpus.row_numbers[corpus.validation].tolist())
    wanted = {tuple(corpus.tokens(index).tolist()) for index in corpus.validation.tolist()}
    tokeniser, lines = RowTokeniser(recipe), []
    rows = (
        read_rows([str(recipe.regenerated_file)]) if data.regenerate else read_rows(data.train, data.max_rows)
    )
    for row in rows:
        if row.number in numbers and any(tuple(ids.tolist()) in wanted for ids, _ in tokeniser(row).samples):
            value = (
                {"category": Path(row.source).name} | row.value if isinstance(row.value, dict) else row.value
            )
            lines.append(json.dumps(value, default=str) + "\n")
    if not lines:  # a template that reads the date gives other tokens today
        raise UserError("The run's held-out chats cannot be found in its data. Give --prompts.")
    path = recipe.output_dir / f"held-out-{corpus.fingerprint[:8]}.jsonl"  # a name that no user's file has
    with writing(recipe.output_dir):
        write_whole(path, "".join(lines).encode())
    logger.info("Using the run's %d held-out chats, in %s.", len(lines), path)
    return str(path)
