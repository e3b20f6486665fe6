"""Every target that an engine can draft for, as a tiny model, through the commands.

`python -m tests.target.sweep` writes the table in docs/targets.md. Given model types, it only tries those.
"""

import contextlib
import io
import logging
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from draftsmith.engines import advice
from draftsmith.engines.registry import SERVING_ENGINES
from draftsmith.engines.vllm import targets as vllm
from draftsmith.errors import UserError
from draftsmith.evaluate import evaluation, loading
from draftsmith.evaluate.loading import evaluate_files
from draftsmith.evaluate.subject import Subject
from draftsmith.features.mooncake.reference import shallow_states
from draftsmith.plan.estimate import make_plan
from draftsmith.plan.machine import Machine
from draftsmith.recipe.schema import Recipe
from draftsmith.run.capture import capture
from draftsmith.run.pipeline import train
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.generate import GenerationRequest, generate
from draftsmith.target.info import CaptureSpec, target_architecture
from draftsmith.target.model import load_target
from draftsmith.target.prefill import Prefill
from draftsmith.target.sampling import Sampling
from draftsmith.token_tree import lay_out
from draftsmith.train.job import describe_shapes
from tests import tiny
from tests.data.chats import user, write_lines
from tests.target.helpers import random_prompt
from tests.target.shrink import REACH, save_shrunk

PAGE = Path(__file__).parents[2] / "docs" / "targets.md"
HEADER = "| Model type | Class | vLLM | SGLang | Samples run | Engine's values checked |\n"
ALGORITHMS = ("eagle3", "dflash", "dflash2", "dspark")
# Engines know these by the class that their published config names.
PUBLISHED_AS = {"kimi_k25": "KimiK25ForConditionalGeneration"}
# A classifier, which transformers also lists under Gemma 3's class.
NOT_LANGUAGE_MODELS = {"shieldgemma2"}
# People ask for these, though no engine drafts for them.
ALSO = ("gemma3n_text", "qwen4_text")
CLOSE = {"atol": 2e-3, "rtol": 2e-3}


def model_types():
    classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    drafted = {
        model_type
        for model_type, architecture in (classes | PUBLISHED_AS).items()
        for engine in SERVING_ENGINES.values()
        for method in ("EAGLE3", "DFLASH", "DSPARK")
        if engine.hands_over_states(architecture, method)
    }
    return sorted(drafted.union(ALSO) - NOT_LANGUAGE_MODELS)


def try_target(model_type, folder, **changes):
    """The cells of its row. It raises unless every step agrees with transformers, or all refuse alike."""
    target = str(folder / "target")
    loader = save_shrunk(model_type, target, PUBLISHED_AS.get(model_type), **changes)
    question = {"messages": [user("A question that outgrows every window")]}
    chats = write_lines(folder / "chats.jsonl", [question])
    recipe = Recipe(
        target={"model": target},
        draft={"depth": 2, "layers": 1},
        data={"train": chats, "regenerate": True, "max_length": 128},
        regenerate={"max_new_tokens": 4},
        train={"max_steps": 1, "precision": "fp32", "optimizer": "adamw"},
        output_dir=folder / "run",
    )
    try:
        make_plan(recipe, Machine.here())
    except UserError as refusal:
        with patch("draftsmith.target.model.load_checkpoint", side_effect=AssertionError):
            try:
                train(recipe)
            except UserError as error:
                assert str(error) == str(refusal)
                return [str(refusal)]
        raise AssertionError("Only the plan refuses it.") from None

    reference = loader.from_pretrained(target, attn_implementation="eager").requires_grad_(False)
    cells = check_states(recipe, reference)
    capture(recipe)
    draft = train(recipe.changed("engine", backend="cache"))
    trials, run_trials = [], evaluation.run_trials
    with patch.object(loading, "run_trials", lambda *parts: trials.extend(run_trials(*parts)) or trials):
        options = evaluation.EvalOptions(max_new_tokens=6, baseline=False)
        evaluate_files(Subject(recipe.target, str(draft), [chats]), options)
    prompt = tiny.make_tokenizer().apply_chat_template(question["messages"], add_generation_prompt=True)
    assert_greedy(reference, prompt["input_ids"], trials[0].speculative.tokens, "eval")
    return [*serving_cells(recipe), *cells]


def own_logits(reference, tokens):
    return reference(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0]


def assert_greedy(reference, prompt, answer, step):
    logits = own_logits(reference, prompt + answer[:-1])[len(prompt) - 1 :]
    shortfall = logits.amax(1) - logits[range(len(answer)), answer]
    assert shortfall.max() < 1e-3, f"The text of {step} is not the target's."


@torch.no_grad()
def check_states(recipe, reference):
    """Long samples that share a prefix, through everything that runs the target or a part of it."""
    target, ends = load_target(recipe.target, "cpu"), load_embedding_and_head(recipe.target, "cpu")
    trunk = random_prompt(REACH + 13)
    samples = [trunk, trunk[:20] + random_prompt(REACH), random_prompt(9), random_prompt(14)]
    tree, order = lay_out(list(map(np.array, samples)), min_shared=1)
    prefill, finals = Prefill(target), []
    for _, part in prefill.passes(tree):
        finals += part.split(prefill.final_states(part)[part.paths])
    for index, final in zip(order, finals, strict=True):
        expected = own_logits(reference, samples[index])
        logits = ends.teacher.logits(final)
        assert logits.shape[1] == target.info.vocab_size
        torch.testing.assert_close(logits[:, : expected.shape[1]], expected, **CLOSE)

    requests = [GenerationRequest(sample, 4) for sample in samples]
    states = []
    with patch.object(target, "logits", lambda final, own=target.logits: states.append(final) or own(final)):
        for request in generate(target, list(requests), Sampling(), (), batch_size=4):
            assert_greedy(reference, request.prompt, request.answer, "regeneration")
    # A wrong state often still gives the same token.
    firsts = torch.stack([final[-1] for final in finals])
    assert torch.cdist(firsts, torch.cat(states), p=1).amin(1).max() < 1e-3 * firsts.abs().sum(1).min()

    return ["packed" if prefill.can_pack else "one by one", check_parts(recipe, target, ends, trunk)]


def check_parts(recipe, target, ends, tokens):
    """What a trainer loads when an engine runs the target: its final norm and its first layers."""
    aux_layers, norm_inputs = (1, 2, 3), []
    for module in target.decoder.children():
        if type(module) is type(ends.norm):
            module.register_forward_pre_hook(lambda _, args: norm_inputs.append(args[0]))
    aux, final = target.run(torch.tensor([tokens]), aux_layers)
    if target_architecture(target.info) in vllm.WITH_INTERFACE:
        torch.testing.assert_close(ends.norm(norm_inputs[-1]), final, **CLOSE)
    spec = CaptureSpec(target.info, aux_layers)
    shallow = shallow_states(recipe.target, spec, ends.teacher.embedding, np.array(tokens))
    for ours, theirs in zip(aux[0].chunk(3, 1), shallow[1:], strict=False):
        torch.testing.assert_close(ours, theirs, **CLOSE)
    return "yes" if len(shallow) > 1 else "no"


def serving_cells(recipe):
    drafts = (recipe.changed("draft", algorithm=key, aux_layers=[2, 3]) for key in ALGORITHMS)
    jobs = list(map(describe_shapes, drafts))
    architecture, cells = target_architecture(jobs[0].target), []
    for key, engine in SERVING_ENGINES.items():
        served = [job.config for job in jobs if not advice.serving_problems(job.config, job.target)[key]]
        cell = "yes" if len(served) == len(jobs) else ", ".join(config.title for config in served) or "no"
        methods = [config.serving()[key].method for config in served]
        if engine.hands_over_states(architecture, None) is None:
            cell = "unknown"
        elif served and not any(engine.can_capture(architecture, method) for method in methods):
            cell += ", but no capture"
        cells.append(cell)
    return [f"`{architecture}`", *cells]


def main(wanted):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("draftsmith").setLevel(logging.ERROR)
    rows, refusals, failures = "", "", []
    for model_type in wanted or model_types():
        try:
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                cells = try_target(model_type, Path(folder))
        except Exception:
            failures.append(model_type)
            print(f"FAILED {model_type}\n{traceback.format_exc()}", flush=True)
            continue
        print(row := f"| `{model_type}` | {' | '.join(cells)} |", flush=True)
        if len(cells) == 1:
            refusals += f"{row}\n"
        else:
            rows += f"{row}\n"
    if failures:
        sys.exit(f"These failed: {' '.join(failures)}")
    if not wanted:
        PAGE.write_text(
            f"{PAGE.read_text().partition(HEADER)[0]}{HEADER}|---|---|---|---|---|---|\n{rows}\n"
            f"### Refused\n\n| Model type | Message |\n|---|---|\n{refusals}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
