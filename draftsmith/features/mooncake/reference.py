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
from draftsmith.target.aux_states import merge_streams, tapping
from draftsmith.target.info import CaptureSpec, TargetInfo, empty_model, find_decoder
from draftsmith.target.merge import merged
from draftsmith.target.stored_names import StoredNames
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
            return _run(section, spec, embedding.cpu(), torch.tensor(tokens.tolist()))
    except Exception as error:  # an engine runs many checkpoints that transformers cannot
        logger.info("The values of the engine's aux layers are not checked: %s", error)
        return []


def _run(section: TargetSection, spec: CaptureSpec, embedding: Tensor, tokens: Tensor) -> list[Tensor]:
    whole = empty_model(section)
    decoder, layers = find_decoder(whole, spec.target)
    depth = _affordable_depth(spec, decoder, layers)
    part = _load_part(spec.target, whole, depth, embedding)
    stack = next(getattr(part, name) for name, child in decoder.named_children() if child is layers)
    for layer, original in zip(stack, layers, strict=False):
        # Some families scale a layer by the depth of the whole model.
        vars(layer).update({name: value for name, value in vars(original).items() if type(value) is float})
    states: list[Tensor] = []
    outputs: list[Any] = []
    for layer in stack:
        layer.register_forward_hook(lambda _, args, output: outputs.append(output))
    with tapping(stack, range(depth), lambda _, state: states.append(state.clone())):
        part(input_ids=tokens[None], use_cache=False)
    last = outputs[depth - 1]
    states.append(merge_streams(last[0] if isinstance(last, tuple) else last))
    # Streams that lie side by side are mixed by the next layer, which is not loaded.
    return [state[0] for state in states if state.shape[-1] == spec.target.hidden_size]


def _affordable_depth(spec: CaptureSpec, decoder: Any, layers: nn.ModuleList) -> int:
    sizes = [sum(weight.numel() for weight in module.parameters()) for module in (decoder, *layers)]
    sizes[0] -= sum(sizes[1:]) + decoder.get_input_embeddings().weight.numel()
    totals, first = np.cumsum(sizes), spec.aux_layers[0]
    if totals[first] > MAX_PARAMETERS_TO_FIRST:
        raise ValueError(f"the layers before the first have {totals[first] / 1e9:.1f}B parameters.")
    return max((each for each in spec.aux_layers if totals[each] <= MAX_PARAMETERS_TO_OTHERS), default=first)


def _load_part(info: TargetInfo, whole: Any, depth: int, embedding: Tensor) -> Any:
    """The decoder with only its first layers."""
    decoder, layers = find_decoder(whole, info)
    paths = {module: f"{path}." for path, module in whole.named_modules()}
    table = f"{paths[decoder.get_input_embeddings()]}weight"
    first_layers = tuple(paths[layer] for layer in layers[:depth])
    files = WeightFiles(merged(info.adapter.section).model if info.adapter else info.name)
    names, wanted = StoredNames(whole), {}
    for stored in files.shard_of:
        name = names.in_model(stored, converted=False)
        is_outside_layers = name.startswith(paths[decoder]) and not name.startswith((paths[layers], table))
        if is_outside_layers or name.startswith(first_layers):
            wanted[stored] = name.removeprefix(paths[decoder])
    tensors = {wanted[stored]: tensor for stored, tensor in files.read_tensors(wanted).items()}
    quantisation = info.setting("quantization_config", {})
    weights = _dequantise(tensors, quantisation.get("weight_block_size") or FP8_BLOCK, info.dtype)
    config = deepcopy(info.config)
    config.num_hidden_layers = depth
    vars(config).pop("quantization_config", None)
    if not sys.stderr.isatty():
        disable_progress_bar()
    part, report = type(decoder).from_pretrained(
        None,
        config=config,
        state_dict=weights | {table.removeprefix(paths[decoder]): embedding},
        dtype=info.dtype,
        attn_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"transformers does not find {min(report['missing_keys'])}.")
    return part.eval()


def _dequantise(stored: dict[str, Tensor], block: tuple[int, int], dtype: torch.dtype) -> dict[str, Tensor]:
    """FP8 in blocks, as DeepSeek's family is published. Any other quantisation is an error."""
    weights = {}
    for key, tensor in stored.items():
        if key.endswith("_scale_inv"):
            continue
        if (scales := stored.get(f"{key}_scale_inv")) is not None:
            scales = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            tensor = (tensor.float() * scales[: tensor.shape[0], : tensor.shape[1]]).to(dtype)
        if tensor.element_size() < 2 or tensor.dtype in (torch.int16, torch.int32):
            raise ValueError(f"{key} is quantised.")
        weights[key] = tensor
    return weights
