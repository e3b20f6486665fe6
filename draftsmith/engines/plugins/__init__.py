"""What vLLM and SGLang load through their entry points. It does nothing in an engine that only serves."""

import os

SETTINGS_VARIABLE = "DRAFTSMITH_CAPTURE"


def register_with_vllm() -> None:
    if SETTINGS_VARIABLE in os.environ:
        from vllm import ModelRegistry

        ModelRegistry.register_model("ExtractHiddenStatesModel", f"{__name__}.vllm:CaptureModel")


def register_with_sglang() -> None:
    if SETTINGS_VARIABLE in os.environ:
        from draftsmith.engines.plugins import sglang

        sglang.register()
