"""A draft's attention windows and rotary settings, from old and new config keys."""

from typing import Any

from draftsmith.errors import UserError
from draftsmith.models.checkpoint_keys import CheckpointKeys
from draftsmith.models.rotary import ROPE_TYPES

ROPE_KEYS = {
    "linear": ["factor"],
    "yarn": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
}
POSITIVE_KEYS = (
    "rope_theta",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_dim",
    *ROPE_KEYS["llama3"],
)


def read_windows(keys: CheckpointKeys) -> tuple[int | None, ...]:
    if keys.draftsmith and keys.draftsmith.windows:
        return tuple(keys.draftsmith.windows)
    layers = range(keys.num_hidden_layers)
    if keys.layer_types is None:
        derives_types = keys.model_type == "qwen3" and keys.use_sliding_window and keys.sliding_window
        sliding = [bool(derives_types) and layer >= keys.max_window_layers for layer in layers]
    else:
        sliding = [kind == "sliding_attention" for kind in keys.layer_types]
    if len(sliding) != len(layers):
        raise UserError(f"layer_types has {len(sliding)} entries for {len(layers)} layers.")
    if keys.use_swa and not any(sliding):
        sliding = [True for _ in layers]
    window = keys.swa_window_size or keys.sliding_window
    if any(sliding) and window is None:
        raise UserError("config.json has sliding layers but no sliding_window.")
    return tuple(window if slides else None for slides in sliding)


def read_rope(keys: CheckpointKeys, windows: tuple[int | None, ...], head_dim: int) -> dict[str, Any]:
    rope = keys.rope_parameters | keys.rope_scaling
    if "full_attention" in rope or "sliding_attention" in rope:
        kinds = {"sliding_attention" if window else "full_attention" for window in windows}
        if keys.speculators_model_type and "sliding_attention" in rope:
            kinds = {"sliding_attention"}  # that trainer rotates every layer by this entry
        rope, *others = (rope.get(kind) or {} for kind in kinds)
        if not rope or any(other != rope for other in others):
            raise UserError("rope_parameters must give all of the draft's layers one and the same rotation.")
    # Multimodal RoPE is plain RoPE on text.
    rope = {key: value for key, value in rope.items() if value is not None and not key.startswith("mrope_")}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind == "mrope":
        kind = rope["rope_type"] = "default"
    if kind not in ROPE_TYPES:
        raise UserError(f"It uses RoPE of type {kind!r}, which Draftsmith does not compute.")
    for key in ROPE_KEYS.get(kind, []):
        if key not in rope:
            raise UserError(f"RoPE of type {kind} needs the key {key}, which config.json lacks.")
    for key, value in rope.items():
        if key in POSITIVE_KEYS and not (isinstance(value, int | float) and value > 0):
            raise UserError(f"{key} in config.json must be a positive number, not {value!r}.")
    rope.setdefault("rope_theta", keys.rope_theta or 10000.0)
    if kind in ("yarn", "llama3"):
        rope.setdefault("original_max_position_embeddings", keys.max_position_embeddings)
    share = rope.pop("partial_rotary_factor", keys.partial_rotary_factor)
    if "rope_dim" in rope:
        share = rope.pop("rope_dim") / head_dim
    return rope if share == 1 else rope | {"partial_rotary_factor": share}
