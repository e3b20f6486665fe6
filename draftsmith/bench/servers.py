"""Which servers `bench` times: an engine that it starts, or two that are running."""

from dataclasses import dataclass
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, Recipe


@dataclass(frozen=True)
class Urls:
    with_draft: str
    without: str
    served_model: str | None = None


def choose_servers(
    recipe: Recipe | None,
    engine: str | None,
    python: Path | None,
    args: str | None,
    tensor_parallel: int | None,
    draft_tokens: list[str] | None,
    url: str | None,
    baseline_url: str | None,
    served_model: str | None,
) -> tuple[EngineSection, Urls | None]:
    """How to start an engine, from the recipe's `engine` keys and the options, or else the given servers."""
    section = recipe.engine if recipe else EngineSection()
    if url or baseline_url or served_model:
        if not (url and baseline_url):
            raise UserError("Give both --url, a server with the draft, and --baseline-url, one without.")
        if engine or python or args or tensor_parallel or draft_tokens:
            raise UserError(
                "With --url no engine is started. Remove --engine, --python, --engine-args, "
                "--tensor-parallel and --draft-tokens."
            )
        return section, Urls(url, baseline_url, served_model)
    from draftsmith.engines.registry import SERVING_ENGINES  # imports torch

    if engine and engine not in SERVING_ENGINES:
        raise UserError(f"--engine must be {' or '.join(SERVING_ENGINES)}, not {engine!r}.")
    keys = section.model_dump() | {"replicas": 1}
    if engine and section.backend in SERVING_ENGINES and engine != section.backend:
        keys |= {"python": None, "args": ""}  # these are the other engine's
    given = {"backend": engine, "python": python, "args": args, "tensor_parallel": tensor_parallel}
    return EngineSection(**keys | {key: value for key, value in given.items() if value is not None}), None
