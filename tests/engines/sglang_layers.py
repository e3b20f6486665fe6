"""Runs in SGLang's environment: with our plugin, its models' own hooks must choose the layers asked for."""

from importlib import import_module
from types import SimpleNamespace

from sglang.srt.plugins.hook_registry import HookRegistry
from torch import nn

from draftsmith.engines.sglang import plugin as plugin

CLASSES = {
    "deepseek_v2": ["DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM"],
    "glm4_moe": ["GlmMoeDsaForCausalLM", "Glm4MoeForCausalLM"],
    "glm4_moe_lite": ["Glm4MoeLiteForCausalLM"],
    "gpt_oss": ["GptOssForCausalLM"],
    "llama": ["LlamaForCausalLM"],
}


def captured(kind, boundaries):
    model = kind.__new__(kind)  # its layers need a GPU
    nn.Module.__init__(model)
    model.model, model.pp_group = nn.Module(), SimpleNamespace(is_last_rank=True)
    model.config = SimpleNamespace(num_hidden_layers=61)
    import_module(plugin.SETUP).configure_aux_hidden_state_capture(
        model=model,
        eagle_use_aux_hidden_state=True,
        eagle_aux_hidden_state_layer_ids=[boundary - 1 for boundary in boundaries],
        dflash_use_aux_hidden_state=False,
        dflash_target_layer_ids=None,
        is_dspark=False,
    )
    return model.model.layers_to_capture


plugin.register()
HookRegistry.apply_hooks()
for module, names in CLASSES.items():
    for name in names:
        for boundaries in ([2, 30, 58], [3, 30, 58], [1, 2, 3]):
            found = captured(getattr(import_module(f"sglang.srt.models.{module}"), name), boundaries)
            assert found == boundaries, f"{name} captures {found} for {boundaries}"
