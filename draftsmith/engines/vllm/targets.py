"""The targets whose hidden states vLLM hands over. Read from its source."""

from draftsmith.engines.adapter import architectures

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
        Qwen3OmniMoeThinker Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe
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
    # The first three wrappers inherit the interface, but their language models lack it.
    multimodal="""
        Exaone4_5_ Qwen4Exp Qwen4Moe Gemma3 Gemma3n Glm4v Glm4vMoe Inkling Lfm2Vl MossTranscribeDiarize
        Qwen2VL
    """,
    other="GPT2LMHeadModel",
)

# Capture takes the state after the last layer as one more aux layer. Their final norm reads a learnt mix of
# several states, which that is not.
WITHOUT_FINAL_STATE = architectures(causal="DeepseekV4", multimodal="Inkling2 Inkling2Loop")
