"""For each architecture in an engine's registry, the algorithms to which its class hands hidden states.

Runs in the engine's environment: target_classes.py ENGINE OUT.json. It also lists the language models
that transformers has there.
"""

import json
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

LAYER_IDS = [3, 5]


class MediaLibraries:
    """Multimodal classes import these, which the environment lacks. Nothing here calls them."""

    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] in ("torchvision", "torchaudio", "cv2", "timm"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="1.0")

    def exec_module(self, module):
        pass


def vllm_classes():
    """A class that does not import on a CPU is null."""
    from vllm.model_executor.models.interfaces import supports_eagle3
    from vllm.model_executor.models.registry import ModelRegistry

    sys.meta_path.append(MediaLibraries())
    found = {}
    for name, entry in ModelRegistry.models.items():
        try:
            found[name] = supports_eagle3(entry.load_model_cls())
        except Exception as error:
            print(name, repr(error))
            found[name] = None
    return found


def sglang_classes():
    """For each of a class's hooks, whether it takes LAYER_IDS for the layers that the states enter."""
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    import torch

    torch.ops.sgl_kernel = MagicMock()  # some modules look their kernels up as they are imported
    from sglang.srt.models.registry import ModelRegistry

    found = {}
    for name, model_class in ModelRegistry.models.items():
        found[name] = {}
        for kind in ("eagle3", "dflash", "dspark"):
            if hook := getattr(model_class, f"set_{kind}_layers_to_capture", None):
                model = MagicMock()
                model.model.layers = [MagicMock() for _ in range(8)]
                with suppress(Exception):  # some hooks need more of a real model
                    hook(model, LAYER_IDS)
                found[name][kind] = model.model.layers_to_capture == LAYER_IDS
    return found


if __name__ == "__main__":
    engine, out = sys.argv[1:]
    classes = vllm_classes() if engine == "vllm" else sglang_classes()
    from transformers.models.auto import modeling_auto

    found = {
        "version": version(engine).partition("+")[0],
        "classes": classes,
        "causal": list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()),
        "multimodal": list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()),
    }
    Path(out).write_text(json.dumps(found))
