"""What vLLM serves, from which release on, and with which command. Read from its source."""

import json
from collections.abc import Iterator

from draftsmith.engines.architectures import architectures
from draftsmith.models.config import DraftConfig

NAME = "vLLM"
CHECKED_VERSION = "0.36.0"

# One interface, SupportsEagle3, hands hidden states to every algorithm and to capture.
WITH_INTERFACE = architectures(
    causal="""
        AXK1 Afmoe Apertus Arcee Beam Cohere2Moe Cwm DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Ergo
        Ernie4_5 FlexOlmo GPTBigCode GPTJ GPTNeoX Gemma Gemma4 Glm GlmMoeDsa GptOss Granite GraniteMoe
        GraniteMoeSWA GraniteMoeShared GraniteSWA HunYuanDenseV1 HunYuanMoEV1 InternLM3 Jais2 KimiLinear
        Kolibri1 Laguna Lfm3 Llama Llama4 Mellum MiMoV2 MiMoV2Flash MiniCPM MiniCPM3 MiniMaxM2 Ministral3
        Mistral ModernBertDecoder NemotronH Olmo Olmo2 Olmo3 Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe
        Qwen3Next Qwen3_5 Qwen3_5Moe SeedOss SmolLM3 StableLm Starcoder2 VaultGemma Youtu
    """,
    multimodal="""
        Aria CohereCompass Emu3 Gemma4 Gemma4Unified Glm5Next GraniteDocling HunYuanVL Inkling2 Inkling2Loop
        KimiK25 KimiK3 Llama4 Llava MiniCPMOcr MiniMaxM3Sparse Mistral3 MuseGlimmer MuseSpark Qwen2_5_VL
        Qwen3OmniMoeThinker Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Moe
    """,
    other="NemotronH_Omni_Reasoning_V3",
)
WITHOUT_INTERFACE = architectures(
    causal="""
        BailingMoeV2 Bloom Cohere Cohere2 DeciLM Dory Ernie4_5_Moe Exaone4 ExaoneMoE ExaoneMoe Falcon
        FalconH1 Flint Gemma2 Gemma3 Gemma3n Glm4 Glm4Moe Glm4MoeLite GraniteMoeHybrid HYV3 HYV4 HrmText
        HyperCLOVAX Inkling InternLM2 Lfm2 Lfm2Moe LongcatFlash Mamba2 Mixtral Nemotron OPT OlmoHybrid
        Qwen4Exp Step3p5 Zamba2 Zaya
    """,
    # The first two wrappers inherit the interface, but their language models lack it.
    multimodal="""
        Exaone4_5_ Qwen4Exp Gemma3 Gemma3n Glm4v Glm4vMoe Inkling Lfm2Vl MossTranscribeDiarize Qwen2VL
    """,
    other="GPT2LMHeadModel",
)


def hands_over_states(architecture: str, algorithm: str) -> bool | None:
    """None if unknown. Without a class for a target, vLLM tries transformers' behind the same interface."""
    if architecture in WITH_INTERFACE:
        return True
    return False if architecture in WITHOUT_INTERFACE else None


def cannot_capture(architecture: str, algorithm: str) -> bool:
    return architecture in WITHOUT_INTERFACE


def unsupported(config: DraftConfig, architecture: str) -> Iterator[str]:
    if config.algorithm == "dspark" and config.markov_head_type != "vanilla":
        yield f"DSpark's {config.markov_head_type} Markov head (draft.markov_head_type)"
    if config.algorithm == "eagle3" and config.interleaved_rope:
        yield "Eagle3 with interleaved RoPE"
    if config.algorithm == "eagle3" and config.qk_norm and config.attention_bias:
        yield "Eagle3 with both query/key norms and attention biases"


def first_versions(config: DraftConfig) -> Iterator[str]:
    """For each thing that the draft uses, the first release that reads it."""
    if config.algorithm == "eagle3":
        yield "0.20.0"  # the oldest that was read
        if config.fc_norm or config.norm_output or len(config.aux_layers) != 3:
            yield "0.22.0"
        if config.qk_norm:
            yield "0.24.0"
        return
    yield "0.22.0"  # earlier releases take DFlash's hidden states one layer too early
    if config.algorithm == "dspark" or config.own_mask_embedding or any(config.windows):
        yield "0.25.0"
    if any(config.windows) and not all(config.windows):
        yield "0.26.0"
    if config.algorithm == "dspark" and not config.sample_from_anchor:
        yield "0.27.0"
    if config.algorithm == "dflash2" or config.causal is not None or config.interleaved_rope:
        yield "0.28.0"
    if config.own_head:
        yield "0.31.0"
    if config.algorithm != "dspark" and config.sample_from_anchor:
        yield "0.35.0"


def command(target: str, draft: str, config: DraftConfig) -> list[str]:
    speculation = {
        "method": "dflash" if config.algorithm == "dflash2" else config.algorithm,
        "model": draft,
        "num_speculative_tokens": config.depth,
    }
    return ["vllm", "serve", target, "--speculative-config", json.dumps(speculation)]
