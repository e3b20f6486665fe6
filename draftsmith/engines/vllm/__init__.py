"""vLLM. It imports this as an entry point, even when it only serves, so keep it light."""

import os

from draftsmith.transport import SETTINGS_VARIABLE


def register() -> None:
    if SETTINGS_VARIABLE in os.environ:
        from vllm import ModelRegistry

        ModelRegistry.register_model("ExtractHiddenStatesModel", f"{__name__}.plugin:CaptureModel")
