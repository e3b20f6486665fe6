"""The command line. Each command imports what it needs, so `--help` and a wrong recipe answer at once."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Callable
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

# Of `eval` and `bench`. With a recipe, what is left out comes from it and its run.
RunRecipe = Annotated[
    Path | None, typer.Argument(metavar="[RECIPE]", help="In place of --target, --draft and --prompts.")
]
MeasuredTarget = Annotated[str | None, typer.Option(help="Hub id or folder of the target model.")]
MeasuredDraft = Annotated[str | None, typer.Option(help="Hub id or folder of a draft.")]
Prompts = Annotated[list[str] | None, typer.Option(help="Prompts or chats. May be given more than once.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Longest answer.  [default: 256]")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.  [default: the recipe's, or 0]")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many tokens at most.")]
TopP = Annotated[float | None, typer.Option(help="Sample from this much of the probability.")]
Dtype = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32.  [default: the target's]")]
TemplateFile = Annotated[Path | None, typer.Option(help="A Jinja file, if not the tokenizer's.")]
TemplateOptions = Annotated[str | None, typer.Option(help="Such as '{enable_thinking: false}'.")]
OutFolder = Annotated[
    Path | None, typer.Option(help="Folder for the result and report.html.  [default: the draft's run]")
]

# Only the rank that regenerates writes to these, and it may be any rank.
ANY_RANK_LOGGERS = ("draftsmith.engines.serving", "draftsmith.engines.regenerate.progress")


def _recipe(path: Path, overrides: list[str] | None) -> "Recipe":
    from draftsmith.recipe_file import load_recipe

    return load_recipe(path, overrides or ())


@app.command()
def example(folder: Annotated[Path, typer.Argument(help="Where to put them.")]) -> None:
    """Copy the example recipes and prompts to a folder."""
    from draftsmith.examples import copy_examples

    copy_examples(folder)
    print(printable(f"Next: cd {shlex.quote(str(folder))} && draftsmith train quickstart.yaml"))


@app.command()
def train(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Train a draft, or resume, and export it ready to serve."""
    loaded = _recipe(recipe, overrides)
    from draftsmith import run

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
    recipe: RunRecipe = None,
    overrides: Overrides = None,
    target: MeasuredTarget = None,
    draft: MeasuredDraft = None,
    prompts: Prompts = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first prompts.")] = None,
    max_new_tokens: MaxNewTokens = None,
    depth: Annotated[
        int | None, typer.Option(min=1, max=64, help="Tokens drafted per round.  [default: the draft's]")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Annotated[int | None, typer.Option(help="Fixes what is sampled.")] = None,
    sample_drafts: Annotated[bool, typer.Option("--sample-drafts", help="Sample the drafts too.")] = False,
    min_confidence: Annotated[
        float | None, typer.Option(help="DSpark: cut drafts with less confidence.")
    ] = None,
    baseline: Annotated[bool, typer.Option(help="Also decode without the draft, for the speed-up.")] = True,
    dtype: Dtype = None,
    chat_template: TemplateFile = None,
    template_options: TemplateOptions = None,
    trust_remote_code: TrustCode = False,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Decode with a draft: acceptance length, acceptance by position and speed-up."""
    loaded = _recipe(recipe, overrides) if recipe else None
    from draftsmith.evaluate import files, run
    from draftsmith.evaluate.subject import choose_subject, sampling_of
    from draftsmith.recipe_file import section_from_options

    options = section_from_options(
        run.EvalOptions,
        max_new_tokens=max_new_tokens,
        seed=seed,
        sample_drafts=sample_drafts,
        min_confidence=min_confidence,
        baseline=baseline,
        **sampling_of(loaded, temperature=temperature, top_k=top_k, top_p=top_p),
    )
    subject = choose_subject(
        loaded, target, draft, prompts, dtype, trust_remote_code, chat_template, template_options
    )
    assert subject.draft
    folder = _report_folder(out, subject.draft, "eval")
    template = subject.chat_template, subject.template_options
    result = files.evaluate_files(
        subject.target, subject.draft, subject.prompts, options, limit, depth, *template
    )
    _publish(result, _print_json if as_json else run.print_result, folder, "eval")


@app.command()
def bench(
    recipe: RunRecipe = None,
    overrides: Overrides = None,
    target: MeasuredTarget = None,
    draft: MeasuredDraft = None,
    prompts: Prompts = None,
    engine: Annotated[
        str | None, typer.Option(help="vllm or sglang.  [default: the recipe's, or the one installed]")
    ] = None,
    python: Annotated[Path | None, typer.Option(help="The interpreter of the engine's environment.")] = None,
    engine_args: Annotated[
        str | None, typer.Option(help="More flags for the engine, as typed in a shell.")
    ] = None,
    tensor_parallel: Annotated[int | None, typer.Option(min=1, help="GPUs that share each layer.")] = None,
    url: Annotated[str | None, typer.Option(help="A running server with the draft. None is started.")] = None,
    baseline_url: Annotated[str | None, typer.Option(help="With --url: a like server without it.")] = None,
    served_model: Annotated[str | None, typer.Option(help="With --url: the target's name there.")] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(help="Requests at once.  [default: 1,8,32]")
    ] = None,
    draft_tokens: Annotated[
        list[str] | None, typer.Option(help="Such as 3,5.  [default: the draft's, a half and a quarter]")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(help="Of each timed pass.  [default: 32, or 4 x the concurrency]")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    compare: Annotated[
        bool, typer.Option(help="Also decode some answers here, to compare acceptance.")
    ] = True,
    dtype: Dtype = None,
    chat_template: TemplateFile = None,
    template_options: TemplateOptions = None,
    trust_remote_code: TrustCode = False,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Time vLLM or SGLang with and without a draft, at several loads."""
    loaded = _recipe(recipe, overrides) if recipe else None
    from draftsmith.bench.options import BenchOptions, choose_servers
    from draftsmith.recipe_file import section_from_options

    section, urls = choose_servers(
        loaded, engine, python, engine_args, tensor_parallel, draft_tokens, url, baseline_url, served_model
    )
    from draftsmith.bench import run, summary
    from draftsmith.evaluate.subject import choose_subject, sampling_of

    options = section_from_options(
        BenchOptions,
        concurrency=concurrency or None,
        draft_tokens=draft_tokens or None,
        requests=requests,
        max_new_tokens=max_new_tokens,
        compare=compare,
        **sampling_of(loaded, temperature=temperature, top_k=top_k, top_p=top_p),
    )
    subject = choose_subject(
        loaded, target, draft, prompts, dtype, trust_remote_code, chat_template, template_options, not urls
    )
    folder = _report_folder(out, subject.draft or str(url), "bench")
    result = run.bench(subject, options, section, folder / "logs", urls)
    _publish(result, _print_json if as_json else summary.print_result, folder, "bench")


def _report_folder(out: Path | None, draft: str, name: str) -> Path:
    from draftsmith import report

    folder = out or report.default_folder(draft)
    report.check_folder(folder, name)
    return folder


def _publish(result: dict[str, Any], show: Callable[[Any], None], folder: Path, name: str) -> None:
    from draftsmith import report

    show(result)
    print(printable(f"The report is {report.save_result(folder, name, result)}"), file=sys.stderr)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


class _LogHandler(logging.Handler):
    """Looks up stderr for each line, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0" or record.name.startswith(ANY_RANK_LOGGERS):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(printable(prefix + record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("draftsmith")
    logger.handlers = [_LogHandler()]
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="draftsmith")
    except UserError as error:
        sys.exit(printable(f"Error: {error}"))
    except Interrupted as stop:
        logger.info("%s", stop)
        sys.exit(stop.exit_code)
