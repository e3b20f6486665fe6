"""Give exported drafts to SGLang's own argument parser, config parsers and weight loaders, on the CPU.

Runs in `.venv-sglang`: sglang_load.py TARGET FOLDER. FOLDER/commands.json maps names to serve commands.
For each it saves NAME.pt: the parameters after loading, and what SGLang made of the config.
"""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["SGLANG_RAGGED_VERIFY_MODE"] = "compact"  # the default builds no confidence head

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    configure_aux_hidden_state_capture,
)
from sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state import (
    resolve_spec_aux_hidden_state_config,
)
from sglang.srt.model_loader.loader import DefaultModelLoader, _initialize_model
from sglang.srt.runtime_context import SpawnRanks, get_spec, publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def start(target, folder):
    """As a server without a draft, since SGLang's start-up checks refuse drafts on this device."""
    server = ServerArgs(
        model_path=target,
        device="cpu",
        attention_backend="torch_native",
        dtype="float32",
        disable_radix_cache=True,
    )
    publish(server, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    init_distributed_environment(1, 0, (folder / "rendezvous").as_uri(), 0, "gloo")
    initialize_model_parallel()
    initialize_dp_attention(server_args=server)
    return server


def captured_layers(server, algorithm):
    """The target's layers whose inputs SGLang would hand to the draft."""
    config = ModelConfig.from_server_args(server)
    chosen = resolve_spec_aux_hidden_state_config(
        server_args=server, model_config=config, spec_algorithm=algorithm, is_draft_worker=False
    )
    target = _initialize_model(config, LoadConfig())
    configure_aux_hidden_state_capture(
        model=target,
        eagle_use_aux_hidden_state=chosen.eagle_use_aux_hidden_state,
        eagle_aux_hidden_state_layer_ids=chosen.eagle_aux_hidden_state_layer_ids,
        dflash_use_aux_hidden_state=chosen.dflash_use_aux_hidden_state,
        dflash_target_layer_ids=chosen.dflash_target_layer_ids,
        is_dspark=chosen.is_dspark,
    )
    return list(target.model.layers_to_capture)


def load_model(server, options):
    config = ModelConfig.from_server_args(
        server, model_path=options.speculative_draft_model_path, is_draft_model=True
    )
    model = _initialize_model(config, LoadConfig())
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)  # what is still NaN afterwards was not loaded
    model.load_weights(DefaultModelLoader(LoadConfig())._get_all_weights(config, model))
    return model


def load(server, options):
    model = load_model(server, options)
    attentions = [layer.self_attn for layer in getattr(model, "model", model).layers]
    rotary = attentions[0].rotary_emb
    return {
        "parameters": {name.removeprefix("model."): value.data for name, value in model.named_parameters()},
        "aux_layers": captured_layers(
            server, SpeculativeAlgorithm.from_string(options.speculative_algorithm)
        ),
        "windows": [attention.attn.sliding_window_size for attention in attentions],
        "causal": [attention.attn.attn_type.name == "DECODER" for attention in attentions],
        "rotation": rotary.cos_sin_cache[:64].clone(),
        "interleaved_rope": not rotary.is_neox_style,
        "gamma": getattr(model, "gamma", None),
        "mask_token_id": model.draft_config.mask_token_id if hasattr(model, "draft_config") else None,
        **{
            name: getattr(model, name, None)
            for name in ("hot_token_id", "load_lm_head_from_target", "block_size", "sample_from_anchor")
        },
    }


def main(target, folder):
    server = start(target, folder)
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    for name, command in json.loads((folder / "commands.json").read_text()).items():
        options = parser.parse_args(shlex.split(command)[3:])
        with get_spec().override(
            speculative_draft_model_path=options.speculative_draft_model_path,
            speculative_draft_window_size=options.speculative_draft_window_size,
        ):
            torch.save(load(server, options), folder / f"{name}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
