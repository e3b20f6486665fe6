"""llama.cpp, which serves a draft once its own converter has made GGUF files of it and its target."""

import re
import shlex
from pathlib import Path

from draftsmith.engines.adapter import Runtime, architectures
from draftsmith.models.config import DraftConfig, ShippedConfig

CONVERTER = "python llama.cpp/convert_hf_to_gguf.py"

# The classes that it converts to a model whose graph sets `t_layer_inp`. With any other, a draft aborts it.
TARGETS = architectures(
    causal="""
        DeepseekV4 Flint Gemma4 GptOss Granite GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared
        GraniteSWA HunYuanDenseV1 InternLM3 Lfm2 Lfm2Moe Lfm3 Llama MiMoV2 MiMoV2Flash MiniCPM MiniMaxM2
        Mistral Mixtral NemotronH Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe Qwen4Exp Zaya
    """,
    multimodal="""
        Gemma4 Gemma4Unified HunYuanVL Llava MiniCPMOcr MiniMaxM3Sparse MuseGlimmer MuseSpark Qwen3VL Qwen3_5
        Qwen3_5Moe Qwen4Exp
    """,
)


class LlamaCpp(Runtime):
    key = name = "llama.cpp"
    checked_version = "commit f5e6915c2"

    def hands_over_states(self, architecture: str, method: str | None) -> bool | None:
        return architecture in TARGETS

    def requirement(self, version: str) -> str:
        return f"This needs llama.cpp b{version} or later, with its source in ./llama.cpp."

    def serve_command(self, model: str, draft: str, config: DraftConfig, weights: str | None = None) -> str:
        target, method = weights or _folder(model), config.serving()[self.key].method
        convert = _convert_shipped if isinstance(config, ShippedConfig) else _convert
        serve = f"llama-server -m target.gguf -md draft.gguf --spec-type {method}"
        steps = [
            *convert(target, _folder(draft)),
            f"{serve} --spec-draft-n-max {config.depth} --host 127.0.0.1",
        ]
        return " &&\n".join(steps)


def _convert(target: str, draft: str) -> list[str]:
    return [
        f"{CONVERTER} {target} --outfile target.gguf",
        f"{CONVERTER} {draft} --target-model-dir {target} --outfile draft.gguf",
    ]


def _convert_shipped(target: str, draft: str) -> list[str]:
    """The converter wants the head in one folder with the target's tokenizer, embedding and output layer.
    With no index it reads the files in order, and the last tensor of a name counts."""
    return [
        f'both="$(mktemp -d)" && ln -s "$(realpath {target})"/* "$both" && rm -f "$both"/*.index.json',
        f'ln -sf "$(realpath {draft})/config.json" "$both"',
        f'ln -s "$(realpath {draft})/model.safetensors" "$both/model~draft.safetensors"',
        f"{CONVERTER} {target} --no-mtp --outfile target.gguf",
        f'{CONVERTER} "$both" --mtp --outfile draft.gguf',
    ]


def _folder(name: str) -> str:
    """A shell word for a model's folder, since the converter takes no Hub id."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return f'"$(hf download {name} --quiet)"' if is_hub_id else shlex.quote(name)
