"""Greedy decoding in real vLLM, in float32, with each draft in turn. Runs in `.venv-vllm`.

    .venv-vllm/bin/python tests/engines/vllm_decode.py --target MODEL --prompts ids.json \
        --max-tokens 64 --out result.json DRAFT [DRAFT ...]

`ids.json` is a list of token id lists. The result maps each draft to its tokens and vLLM's counters.
The draft `none` is the target alone.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

from target_classes import MediaLibraries
from transformers import AutoConfig
from triton.runtime.interpreter import interpreter_builder
from vllm import LLM, ModelRegistry, SamplingParams, _custom_ops

MTP_CLASSES = {
    "Qwen3_5ForConditionalGeneration": "Qwen3_5MTP",
    "Qwen3_5MoeForCausalLM": "Qwen3_5MoeMTP",
    "Qwen3NextForCausalLM": "Qwen3NextMTP",
    "Glm4MoeForCausalLM": "Glm4MoeMTPModel",
}


def speculative_config(draft):
    config = json.loads((Path(draft) / "config.json").read_text())
    if "depth" in config.get("draftsmith", {}):
        method, depth = "mtp", config["draftsmith"]["depth"]
    elif "eagle_config" in config:
        method, depth = "eagle3", config["ttt_length"]
    elif "markov_rank" in config:
        method, depth = "dspark", config["block_size"]
    else:
        method, depth = "dflash", config["block_size"] - (not config["dflash_config"]["sample_from_anchor"])
    return {"method": method, "model": draft, "num_speculative_tokens": depth}


def import_model_class(model):
    """vLLM would otherwise start a new interpreter to inspect the class, at many seconds each."""
    for name in AutoConfig.from_pretrained(model).architectures:
        for each in filter(None, [name, MTP_CLASSES.get(name)]):
            ModelRegistry.register_model(each, ModelRegistry.models[each].load_model_cls())


def mend_grouped_norm():
    """Block drafts norm all layers' context keys in one call, with a row of weights per layer.
    These CPU kernels apply the first row to every layer, so call them a layer at a time."""
    kernel = _custom_ops.rms_norm

    def rms_norm(out, states, weight, eps):
        groups = (
            zip(out, states, weight, strict=True)
            if weight is not None and weight.ndim == 2
            else [(out, states, weight)]
        )
        for group in groups:
            kernel(*group, eps)

    _custom_ops.rms_norm = rms_norm


def decode(options, prompts, target, draft):
    engine = LLM(
        target,
        speculative_config=None if draft == "none" else speculative_config(draft),
        dtype="float32",
        enforce_eager=True,
        language_model_only=True,
        distributed_executor_backend="uni",
        max_model_len=max(map(len, prompts)) + options.max_tokens + 64,
        max_num_seqs=min(len(prompts), 64),
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=options.cache_mib << 20,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=False,
        generation_config="vllm",
        disable_log_stats=False,
    )
    sampling = SamplingParams(temperature=0, max_tokens=options.max_tokens, ignore_eos=options.ignore_eos)
    answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    result = {"tokens": [list(answer.outputs[0].token_ids) for answer in answers]}
    if draft != "none":
        metrics = {
            metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in engine.get_metrics()
        }
        result |= {name: metrics[name].value for name in ("drafts", "draft_tokens", "accepted_tokens")}
        result["accepted_tokens_per_pos"] = metrics["accepted_tokens_per_pos"].values
        result["acceptance_length"] = 1 + result["accepted_tokens"] / max(result["drafts"], 1)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("drafts", nargs="+")
    parser.add_argument("--target", action="append", required=True, help="once, or once for each draft")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--ignore-eos", action="store_true")
    parser.add_argument("--cache-mib", type=int, default=1024)
    options = parser.parse_args()
    prompts = json.loads(options.prompts.read_text())
    sys.meta_path.append(MediaLibraries())
    for model in {*options.target, *options.drafts} - {"none"}:
        import_model_class(model)
    mend_grouped_norm()
    # Two costs that change no result: debugging checks on every integer sum, and scans of the imports.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    gc.freeze()
    results = {}
    for target, draft in zip(cycle(options.target), options.drafts):
        # An engine leaves global state behind, so each gets a process. Forking saves the imports.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[draft] = pool.submit(decode, options, prompts, target, draft).result()
        options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
