"""What SGLang serves, from which release on, and with which command. Read from its source."""

from collections.abc import Iterator

from draftsmith.engines.architectures import architectures
from draftsmith.models.config import DraftConfig, Serving

NAME = "SGLang"
CHECKED_VERSION = "1.0.1"
DEFAULT_HOOK = "EAGLE3"  # captures for a draft that SGLang does not serve

# A class has a hook for each kind of draft. DSpark falls back on DFlash's, and capture uses the draft's.
EVERY_HOOK = architectures(
    causal="""
        DeepseekV2 DeepseekV3 DeepseekV32 Flint Gemma4 Glm4MoeLite GlmMoeDsa GptOss InternLM3 Llama Llama4
        Mellum Ministral3 Mistral Phi3 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe
    """,
    multimodal="""
        Gemma4 Gemma4Unified Glm5Next KimiK25 MiniMaxM3Sparse Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp
    """,
)
EAGLE3_HOOK = architectures(
    causal="""
        Apertus BailingMoeV2 ExaoneMoE ExaoneMoe Gemma3 Glm4Moe LongcatFlash MiniMaxM2 Qwen2 Qwen2Moe
    """,
    multimodal="Gemma3 Llama4 Qwen2_5_VL",
)
DFLASH_HOOK = architectures(
    causal="Beam Ergo Laguna Lfm2 Lfm2Moe MiMoV2 MiMoV2Flash NemotronH",
    multimodal="Inkling KimiK3 Lfm2Vl MuseGlimmer MuseSpark",
    other="NemotronH_Omni_Reasoning_V3",
)
DSPARK_HOOK = architectures(causal="DeepseekV4 KimiLinear")
# SGLang's fallback on transformers has no hook either. Inkling2's takes only drafts that read its last state.
NO_HOOK = architectures(
    causal="""
        AXK1 Afmoe Arcee Bloom Cohere Cohere2 Cohere2Moe Cwm Dbrx DeciLM Dory Dots3Note Ernie4_5
        Ernie4_5_Moe Exaone4 Falcon FalconH1 FlexOlmo GPTBigCode GPTJ GPTNeoX Gemma Gemma2 Gemma3n Glm Glm4
        Granite GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared GraniteSWA HYV3 HYV4 HrmText
        HunYuanDenseV1 HunYuanMoEV1 HyperCLOVAX Inkling InternLM2 Jais2 Kolibri1 Lfm3 Mamba2 MiniCPM
        MiniCPM3 Mixtral ModernBertDecoder Nemotron OPT Olmo Olmo2 Olmo3 OlmoHybrid Olmoe Persimmon Phi
        Qwen4Exp SeedOss SmolLM3 StableLm Starcoder2 Step3p5 VaultGemma Youtu Zamba2 Zaya
    """,
    multimodal="""
        Aria CohereCompass Emu3 Exaone4_5_ Gemma3n Glm4v Glm4vMoe GraniteDocling HunYuanVL Inkling2
        Inkling2Loop Llava MiniCPMOcr Mistral3 Qwen2VL Qwen3OmniMoeThinker Qwen4Moe
    """,
    other="GPT2LMHeadModel",
)

# Their Eagle3 hook turns a layer's id into the boundary after it only if the first id is 1.
EAGLE3_FROM_BOUNDARY_TWO = architectures(
    causal="DeepseekV2 DeepseekV3 DeepseekV32 Glm4MoeLite GlmMoeDsa MistralLarge3 MistralLarge4",
    multimodal="KimiK25",
)
# Their DFlash hook never does so. SGLang makes up for that only when it serves DFlash2.
DFLASH_ONE_LAYER_EARLY = architectures(causal="MuseGlimmer", multimodal="MuseGlimmer")
# Their hook takes a layer's MLP output before the residual is added to it.
WITHOUT_RESIDUAL = architectures(causal="Gemma3", multimodal="Gemma3")


def hands_over_states(architecture: str, method: str | None) -> bool | None:
    """None if unknown."""
    if architecture in EVERY_HOOK:
        return True
    if architecture in EAGLE3_HOOK:
        return method == "EAGLE3"
    if architecture in DFLASH_HOOK:
        return method != "EAGLE3"
    if architecture in DSPARK_HOOK:
        return method == "DSPARK"
    return False if architecture in NO_HOOK else None


def cannot_capture(architecture: str, method: str | None) -> bool:
    is_wrong = architecture in DFLASH_ONE_LAYER_EARLY | WITHOUT_RESIDUAL
    return is_wrong or hands_over_states(architecture, method or DEFAULT_HOOK) is False


def unsupported(config: DraftConfig, serving: Serving, architecture: str) -> Iterator[str]:
    """Whatever the algorithm."""
    if config.own_embedding and config.hidden_size == config.target_hidden_size:
        yield "an embedding other than the target's"
    if architecture in WITHOUT_RESIDUAL:
        yield "a draft on this target, whose hidden states it takes without their residual"
    if serving.method == "EAGLE3" and architecture in EAGLE3_FROM_BOUNDARY_TWO and config.aux_layers[0] != 2:
        yield f"{config.title} on this target unless the first of draft.aux_layers is 2"
    if architecture in DFLASH_ONE_LAYER_EARLY and not serving.shifts_layer_ids:
        yield f"{config.title} on this target, whose hidden states it takes one layer too early"


def command(target: str, draft: str, depth: int, serving: Serving) -> list[str]:
    words = ["python", "-m", "sglang.launch_server", "--model-path", target]
    for name, value in {"draft-model-path": draft, "algorithm": serving.method, **serving.options}.items():
        words += [f"--speculative-{name}", str(value)]
    return words
