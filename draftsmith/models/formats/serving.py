"""Which engines compute a draft as it was trained, and how to start them. As of vLLM 0.36 and SGLang 1.0."""

import json
import shlex
from pathlib import Path

from draftsmith.models.config import DraftConfig
from draftsmith.models.formats.portable import has_unequal_windows
from draftsmith.spec import TargetInfo

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}

# Targets, by model type, whose SGLang class numbers Eagle3's layers rightly only from boundary 2.
SGLANG_COUNTS_FROM_TWO = ("deepseek_v2", "deepseek_v3", "kimi_k2")
# Targets whose SGLang class hands its states to Eagle3 only.
SGLANG_EAGLE3_ONLY = ("qwen2", "qwen2_moe", "gemma3_text", "glm4_moe", "minimax_m2")


def serving_problems(config: DraftConfig, target: TargetInfo) -> dict[str, list[str]]:
    """For `vllm` and `sglang`, what that engine would refuse or compute wrongly. Empty lists if nothing."""
    eagle3, dspark, dflash2 = (config.algorithm == name for name in ("eagle3", "dspark", "dflash2"))
    same_width = config.width == config.target_width
    both = {
        "sliding windows of different sizes (draft.sliding_window)": has_unequal_windows(config),
        "a head count that does not divide the draft's width (draft.heads)": (
            not config.qk_norm and config.width % config.heads != 0
        ),
        "DSpark with its own mask embedding": dspark and config.own_mask_embedding,
        "DFlash2 with a pruned vocabulary (draft.vocab_size)": dflash2 and config.is_pruned,
    }
    vllm = {
        f"DSpark's {config.markov_head_type} Markov head (draft.markov_head_type)": (
            dspark and config.markov_head_type != "vanilla"
        ),
        "Eagle3 with interleaved RoPE": eagle3 and config.interleaved_rope,
        "Eagle3 with both query/key norms and attention biases": eagle3
        and config.qk_norm
        and config.attention_bias,
    }
    sglang = {"an embedding other than the target's": config.own_embedding and same_width}
    if eagle3:
        sglang |= {
            "Eagle3 with query/key norms": config.qk_norm,
            "Eagle3 with norm_before_residual": config.norm_before_residual,
            "Eagle3 with attention biases": config.attention_bias,
            "Eagle3 on one target state (draft.aux_layers)": len(config.aux_layers) * config.target_width
            == config.width,
            "Eagle3 with both sliding and full layers (draft.sliding_window)": any(config.windows)
            and not all(config.windows),
            "Eagle3 on this target unless the first of draft.aux_layers is 2": (
                target.config.model_type in SGLANG_COUNTS_FROM_TWO and config.aux_layers[0] != 2
            ),
        }
    else:
        sglang |= {
            "a block draft with a pruned vocabulary (draft.vocab_size)": config.is_pruned and not dflash2,
            "DSpark or DFlash2 with its own head (draft.train_head)": (
                (dspark or dflash2) and config.own_head and not config.is_pruned
            ),
            "DFlash whose anchor slot predicts (draft.sample_from_anchor)": config.sample_from_anchor
            and not dspark,
            "a block draft of another width than the target's": not same_width,
            f"a block draft on a {target.config.model_type} target": target.config.model_type
            in SGLANG_EAGLE3_ONLY,
        }
    return {
        engine: [
            f"{ENGINE_NAMES[engine]} cannot serve {what}."
            for what, applies in (both | rules).items()
            if applies
        ]
        for engine, rules in (("vllm", vllm), ("sglang", sglang))
    }


def serve_commands(folder: str | Path, config: DraftConfig, target: TargetInfo) -> dict[str, str]:
    """A shell command for each engine that can serve the draft in `folder`."""
    speculation = {
        "method": "dflash" if config.algorithm == "dflash2" else config.algorithm,
        "model": str(folder),
        "num_speculative_tokens": config.depth,
    }
    commands = {
        "vllm": ["vllm", "serve", target.name, "--speculative-config", json.dumps(speculation)],
        "sglang": [
            *("python", "-m", "sglang.launch_server", "--model-path", target.name),
            *("--speculative-draft-model-path", str(folder)),
            *(
                word
                for name, value in _sglang_options(config).items()
                for word in (f"--speculative-{name}", str(value))
            ),
        ],
    }
    problems = serving_problems(config, target)
    return {
        engine: shlex.join([*words, "--host", "127.0.0.1"])
        for engine, words in commands.items()
        if not problems[engine]
    }


def _sglang_options(config: DraftConfig) -> dict[str, object]:
    if config.algorithm == "dspark":
        return {"algorithm": "DSPARK", "dspark-block-size": config.depth}
    verified = config.depth + 1  # SGLang counts the token before the drafted ones too
    if config.algorithm != "eagle3":
        return {"algorithm": "DFLASH", "num-draft-tokens": verified}
    options = {
        "algorithm": "EAGLE3",
        "num-steps": config.depth,
        "eagle-topk": 1,
        "num-draft-tokens": verified,
    }
    if window := config.windows[0]:
        options["draft-window-size"] = window - 1  # its window leaves out the query's own position
    return options
