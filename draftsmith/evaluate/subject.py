"""What `eval` and `bench` measure: given option by option, or taken from a recipe and its run."""

import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftsmith.data import held_out
from draftsmith.data.corpus import prepare
from draftsmith.data.sources import read_rows
from draftsmith.data.unusable import UnusableRow
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.recipe.yaml_file import parse_mapping, read_run_recipe, section_from_options
from draftsmith.regenerate.conversation import parse_chat
from draftsmith.report.results import default_folder, writing

MAX_CHECKED_PROMPTS = 10_000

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
    if trained := read_run_recipe(recipe.output_dir):
        _warn_of_changes(trained, recipe)
    return Subject(
        section_from_options(TargetSection, **keys),
        draft,
        prompts or _held_out_sources(recipe, trained),
        chat_template or recipe.data.chat_template,
        recipe.data.template_options | options,
    )


def sampling_of(recipe: Recipe | None, **given: Any) -> dict[str, Any]:
    """The recipe's `regenerate` keys say how the user's server samples."""
    return {
        key: getattr(recipe.regenerate, key) if recipe and value is None else value
        for key, value in given.items()
    }


def _warn_of_changes(trained: Recipe, recipe: Recipe) -> None:
    for name, then, now in (
        ("target.model", trained.target.model, recipe.target.model),
        ("data.chat_template", trained.data.chat_template, recipe.data.chat_template),
        ("data.template_options", trained.data.template_options, recipe.data.template_options),
        ("data.validation", trained.data.validation, recipe.data.validation),
    ):
        if then != now:
            logger.warning("The run was trained with %s %s, and the recipe now says %s.", name, then, now)


def _held_out_sources(recipe: Recipe, trained: Recipe | None) -> list[str]:
    """Those that the run held out. Before there is a run, those that it would."""
    folder = recipe.output_dir
    if trained:
        path = held_out.stored_chats(folder) or _find_again(trained.model_copy(update={"output_dir": folder}))
    elif recipe.data.validation:
        return recipe.data.validation
    else:
        corpus = prepare(recipe)
        with writing(folder):
            path = held_out.write_chats(corpus, folder)
    if not path.stat().st_size:
        raise UserError("This run holds no chats out of training. Give --prompts.")
    logger.info("Using the run's held-out chats, in %s.", path)
    return [str(path)]


def _find_again(trained: Recipe) -> Path:
    """For a run that stored none. Equal fingerprints prove that today's split is the one it trained on."""
    folder = trained.output_dir
    refusal = f"{folder} did not store its held-out chats, and they cannot be found again. Give --prompts."
    if not (fingerprint := held_out.run_fingerprint(folder)):
        raise UserError(f"{refusal}\nThe run has no checkpoint to say what it was trained on.")
    try:
        corpus = prepare(trained)
    except UserError as error:
        raise UserError(f"{refusal}\n{error}") from None
    if corpus.fingerprint != fingerprint:
        raise UserError(f"{refusal}\nThe data, or how it is tokenised, has changed since the run began.")
    with writing(folder):
        held_out.store_held_out(corpus, folder)
    return held_out.chats_path(folder, fingerprint)


def warn_of_trained_prompts(subject: Subject) -> None:
    """Only a run's export has a record of what it was trained on."""
    run = default_folder(subject.draft) if subject.draft else None
    if not run or not (run / held_out.RECORD).exists():
        return
    chats = []
    for row in itertools.islice(read_rows(subject.prompts), MAX_CHECKED_PROMPTS):
        with suppress(UnusableRow):  # reported when the prompts are read for use
            chats.append(parse_chat(row.value))
    if count := held_out.count_trained(run, chats):
        logger.warning(
            "The draft was trained on %d of the %d prompts checked, so it will look better than it is.",
            *(count, len(chats)),
        )
