"""The targets whose hidden states SGLang hands over. Read from its source."""

from draftsmith.engines.adapter import architectures

# A class has a hook for each kind of draft. DSpark falls back on DFlash's, and capture uses the draft's.
EVERY_HOOK = architectures(
    causal="""
        DeepseekV2 DeepseekV3 DeepseekV32 Flint Gemma4 Glm4MoeLite GlmMoeDsa GptOss InternLM3 Llama Llama4
        Mellum Ministral3 Mistral Phi3 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe
    """,
    multimodal="""
        Gemma4 Gemma4Unified Glm5Next KimiK25 MiniMaxM3Sparse Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4
        Qwen4Exp Qwen4Moe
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
        Inkling2Loop Llava MiniCPMOcr Mistral3 Qwen2VL Qwen3OmniMoeThinker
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
# Only their DFlash hook takes the mean of the residual streams.
EAGLE3_WITH_ALL_STREAMS = architectures(multimodal="Glm5Next")
