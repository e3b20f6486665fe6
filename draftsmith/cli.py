"""The command line. Each command imports what it needs, so `--help` and a wrong recipe answer at once."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftsmith.errors import Interrupted, UserError, printable

if TYPE_CHECKING:
    from draftsmith.recipe import Recipe

app = typer.Typer(
    help="Train speculative-decoding drafts that vLLM and SGLang serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-4.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TargetModel = Annotated[str, typer.Option(help="Hub id or folder of the target model.")]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that ships with the target.")]


def _recipe(path: Path, overrides: list[str] | None) -> "Recipe":
    from draftsmith.recipe import load_recipe

    return load_recipe(path, overrides or ())


@app.command()
def train(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Train a draft, or resume, and export it ready to serve."""
    loaded = _recipe(recipe, overrides)
    from draftsmith.train import run

    run.train(loaded)


@app.command()
def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=65536, help="GPUs in all.  [default: this machine's]")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(help="GiB of each.  [default: as here, or 79]")] = None,
    tflops: Annotated[float | None, typer.Option(help="Sustained by each.  [default: half its peak]")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate memory, disk, transport and time, before anything runs."""
    loaded = _recipe(recipe, overrides)
    for name, value in (("--gpu-memory", gpu_memory), ("--tflops", tflops)):
        if value is not None and not 0.001 <= value <= 1e6:
            raise UserError(f"{name} must lie between 0.001 and 1,000,000, not {value}.")
    from draftsmith.plan import machine, report, show

    result = report.make_plan(loaded, machine.Machine.given(gpus, gpu_memory), tflops)
    if as_json:
        _print_json(result)
    else:
        print(printable(show.format_plan(result)))


@app.command()
def prepare(
    recipe: RecipeFile,
    overrides: Overrides = None,
    show: Annotated[
        int, typer.Option(min=0, help="Print this many samples, with what is trained marked.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Tokenise the data, and say what was dropped and why."""
    loaded = _recipe(recipe, overrides)
    from draftsmith.data import corpus as corpora
    from draftsmith.data.show import print_samples, print_summary
    from draftsmith.data.template import load_tokenizer

    if as_json and show:
        raise UserError("--show prints text. Use it without --json.")
    corpus = corpora.prepare(loaded)
    if show:
        print_samples(corpus, load_tokenizer(loaded.target), show)
    if as_json:
        _print_json(corpus.summary)
    else:
        print_summary(corpus)


@app.command()
def regenerate(recipe: RecipeFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Replace the data's answers with the target's own."""
    loaded = _recipe(recipe, overrides)
    from draftsmith.engines import regenerate as regeneration

    summary = regeneration.regenerate(loaded)
    if as_json:
        _print_json(summary)
    elif not loaded.data.regenerate:
        print(f"To train on {loaded.regenerated_file}, add data.regenerate=true.")


@app.command()
def capture(
    recipe: RecipeFile,
    overrides: Overrides = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Run engines for trainers, and write no cache.")
    ] = False,
) -> None:
    """Write the target's hidden states to a cache, or serve them to trainers."""
    loaded = _recipe(recipe, overrides)
    from draftsmith.train import capture as capturing

    (capturing.serve if serve else capturing.capture)(loaded)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="Hub id or folder of a draft in any published layout.")],
    out: Annotated[Path, typer.Argument(help="Folder to write.")],
    target: TargetModel,
    trust_remote_code: TrustCode = False,
) -> None:
    """Rewrite a draft in the layout that vLLM and SGLang both load."""
    from draftsmith.models import advice, formats
    from draftsmith.recipe import TargetSection
    from draftsmith.spec import read_target

    section = TargetSection(model=target, trust_remote_code=trust_remote_code)
    config, info = formats.convert(source, out, section), read_target(section)
    advice.warn_of_serving_problems(config, info)
    advice.print_serving_advice(out, config, info)


@app.command("eval")
def evaluate(
    target: TargetModel,
    draft: Annotated[str, typer.Option(help="Hub id or folder of a draft in any published layout.")],
    prompts: Annotated[list[str], typer.Option(help="Prompts or chats. May be given more than once.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Longest answer.  [default: 256]")] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, max=64, help="Tokens drafted per round.  [default: the draft's]")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0, the default, is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens at most.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes what is sampled.")] = None,
    sample_drafts: Annotated[bool, typer.Option("--sample-drafts", help="Sample the drafts too.")] = False,
    min_confidence: Annotated[
        float | None, typer.Option(help="DSpark: cut drafts with less confidence.")
    ] = None,
    baseline: Annotated[bool, typer.Option(help="Also decode without the draft, for the speed-up.")] = True,
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32.  [default: the target's]")
    ] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file, if not the tokenizer's.")] = None,
    template_options: Annotated[str, typer.Option(help="Such as '{enable_thinking: false}'.")] = "{}",
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Decode with a draft: acceptance length, acceptance by position and speed-up."""
    from draftsmith.evaluate import files, run
    from draftsmith.recipe import TargetSection, parse_mapping, section_from_options

    options = section_from_options(
        run.EvalOptions,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        sample_drafts=sample_drafts,
        min_confidence=min_confidence,
        baseline=baseline,
    )
    result = files.evaluate_files(
        section_from_options(TargetSection, model=target, dtype=dtype, trust_remote_code=trust_remote_code),
        draft,
        prompts,
        options,
        limit,
        depth,
        chat_template,
        parse_mapping("--template-options", template_options),
    )
    if as_json:
        _print_json(result)
    else:
        run.print_result(result)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


class _LogHandler(logging.Handler):
    """Looks up stderr for each line, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(printable(prefix + record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("draftsmith")
    logger.handlers, logger.level = [_LogHandler()], logging.INFO
    try:
        app(arguments, prog_name="draftsmith")
    except UserError as error:
        sys.exit(printable(f"Error: {error}"))
    except Interrupted as stop:
        logger.info("%s", stop)
        sys.exit(stop.exit_code)
