"""The target's first layers, run on the CPU by plain transformers, to compare an engine's states with."""

import logging
import sys
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils.logging import disable_progress_bar

from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import CaptureSpec, TargetInfo, find_decoder, model_loader
from draftsmith.target.merge import merged
from draftsmith.target.weight_files import WeightFiles

logger = logging.getLogger(__name__)

# A wrong numbering shows at any layer, so the shallowest aux layer is worth more than the others.
MAX_PARAMETERS_TO_FIRST = 2_000_000_000
MAX_PARAMETERS_TO_OTHERS = 200_000_000
FP8_BLOCK = (128, 128)


def shallow_states(
    section: TargetSection, spec: CaptureSpec, embedding: Tensor, tokens: np.ndarray
) -> list[Tensor]:
    """The states at boundaries 0, 1 and so on, up to the deepest aux layer that is cheap to reach, if any."""
    if not spec.aux_layers:
        return []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _run(section, spec, embedding[tokens.tolist()].cpu())
    except Exception as error:  # an engine runs many checkpoints that transformers cannot
        logger.info("The values of the engine's aux layers are not checked: %s", error)
        return []


def _run(section: TargetSection, spec: CaptureSpec, embedded: Tensor) -> list[Tensor]:
    loader, config = model_loader(section)
    with torch.device("meta"):
        whole = loader.from_config(config, trust_remote_code=section.trust_remote_code)
    decoder, layers = find_decoder(whole, spec.target)
    part = _load_part(spec.target, decoder, layers, _affordable_depth(spec, layers), embedded)
    stack = next(getattr(part, name) for name, child in decoder.named_children() if child is layers)
    states: list[Tensor] = []

    def keep_input(layer: nn.Module, args: tuple, kwargs: dict) -> None:
        states.append((args[0] if args else kwargs["hidden_states"])[0].clone())

    def keep_output(layer: nn.Module, args: tuple, output: Any) -> None:
        states.append((output[0] if isinstance(output, tuple) else output)[0].clone())

    stack[0].register_forward_pre_hook(keep_input, with_kwargs=True)
    for layer, original in zip(stack, layers, strict=False):
        layer.register_forward_hook(keep_output)
        # Some families scale a layer by the depth of the whole model.
        vars(layer).update({name: value for name, value in vars(original).items() if type(value) is float})
    part(input_ids=torch.arange(len(embedded))[None], use_cache=False)
    if any(state.shape != embedded.shape for state in states):
        raise ValueError("the target's layers pass on more than one state.")
    return states


def _affordable_depth(spec: CaptureSpec, layers: nn.ModuleList) -> int:
    sizes = np.cumsum([0, *(sum(weight.numel() for weight in layer.parameters()) for layer in layers)])
    first = spec.aux_layers[0]
    if sizes[first] > MAX_PARAMETERS_TO_FIRST:
        raise ValueError(f"the layers before the first have {sizes[first] / 1e9:.1f}B parameters.")
    return max((each for each in spec.aux_layers if sizes[each] <= MAX_PARAMETERS_TO_OTHERS), default=first)


def _load_part(info: TargetInfo, decoder: Any, layers: nn.ModuleList, depth: int, embedded: Tensor) -> Any:
    """The decoder with only its first layers, and a vocabulary of only the embedded tokens."""
    names = {child: name for name, child in decoder.named_children()}
    table = f"{names.pop(decoder.get_input_embeddings())}.weight"
    stack = names.pop(layers)
    wanted = (*(f"{name}." for name in names.values()), *(f"{stack}.{index}." for index in range(depth)))
    quantisation = getattr(info.config, "quantization_config", None) or {}
    block = quantisation.get("weight_block_size") or FP8_BLOCK
    files = WeightFiles(merged(info.adapter.section).model if info.adapter else info.name)
    weights = _dequantise(_read(files, table, wanted), block, info.dtype)
    config = deepcopy(info.config)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = depth, len(embedded), None
    vars(config).pop("quantization_config", None)
    if not sys.stderr.isatty():
        disable_progress_bar()
    part, report = type(decoder).from_pretrained(
        None,
        config=config,
        state_dict=weights | {table: embedded},
        dtype=info.dtype,
        attn_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"transformers does not find {min(report['missing_keys'])}.")
    return part.eval()


def _read(files: WeightFiles, table: str, wanted: tuple[str, ...]) -> dict[str, Tensor]:
    """The tensors whose names within the decoder start so. Only their shards are downloaded."""
    prefix = files.find(table).removesuffix(table)
    starts = tuple(prefix + start for start in wanted)
    tensors = files.read_tensors(name for name in files.shard_of if name.startswith(starts))
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _dequantise(stored: dict[str, Tensor], block: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
    """FP8 in blocks, as DeepSeek's family is published. Any other quantisation is an error."""
    weights = {}
    for key, tensor in stored.items():
        if key.endswith("_scale_inv"):
            continue
        if (scales := stored.get(f"{key}_scale_inv")) is not None:
            scales = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            tensor = (tensor.float() * scales[: tensor.shape[0], : tensor.shape[1]]).to(dtype)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{key} is quantised.")
        weights[key] = tensor
    return weights
