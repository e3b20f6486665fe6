"""From the recipe, a checkpoint if there is one, and the target, to a draft's config and objective."""

from dataclasses import replace
from typing import Any

from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig, ShippedConfig
from draftsmith.models.registry import config_class, config_classes
from draftsmith.models.rotary import ROPE_TYPES
from draftsmith.ops.losses import Objective
from draftsmith.recipe.schema import DraftSection, LossSection
from draftsmith.target.info import TargetInfo

_SHAPE_KEYS = ("intermediate_size", "heads", "kv_heads", "head_dim")
_LATENT_KEYS = ("kv_lora_rank", "o_lora_rank")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def resolve_config(
    section: DraftSection, target: TargetInfo, tokenizer: Any, loaded: DraftConfig | None = None
) -> DraftConfig:
    """Each value is the recipe's, else the loaded draft's, else derived from the target."""
    kind = config_class(section.algorithm or (loaded.algorithm if loaded else None))
    defaults, given = kind.defaults, section.model_dump(exclude_none=True)
    if loaded and not issubclass(kind, type(loaded)):
        raise UserError(f"draft.init_from is {loaded.algorithm}, which cannot start {kind.algorithm}.")
    options = {key for each in config_classes() for key in each.defaults.options}
    if misplaced := given.keys() & options - defaults.options:
        raise UserError(
            f"draft.{min(misplaced)} does not apply to {kind.algorithm}. Remove it, or change "
            "draft.algorithm."
        )
    if issubclass(kind, ShippedConfig):
        return _at_depth(loaded or kind.of_target(target), section)
    base = kind(**vars(loaded)) if loaded else _derive(kind, section, target, tokenizer)
    changes = {key: given[key] for key in ("depth", *_SHAPE_KEYS, *defaults.options) if key in given}
    if section.aux_layers:
        changes["aux_layers"] = tuple(section.aux_layers)
    if section.vocab_size:
        changes["draft_vocab_size"] = min(section.vocab_size, target.vocab_size)
    windows, layers = section.sliding_window, section.layers or base.layers
    if isinstance(windows, list):
        if len(windows) != layers:
            raise UserError(f"draft.sliding_window needs one entry per layer: {layers}.")
        changes["windows"] = tuple(windows)
    elif windows or layers != base.layers:
        changes["windows"] = (windows,) * layers
    config = replace(base, **changes)
    config = replace(config, own_head=config.own_head or config.is_pruned or section.train_head)
    config.check()
    return config


def _at_depth(config: DraftConfig, section: DraftSection) -> DraftConfig:
    """For a draft whose shape is its target's. A resolved recipe spells that shape out."""
    shape = {key: getattr(config, key) for key in (*_SHAPE_KEYS, "layers", "vocab_size")}
    given = section.model_dump(exclude_defaults=True, exclude={"algorithm", "init_from", "depth"})
    for key, value in given.items():
        if value != shape.get(key):
            raise UserError(
                f"draft.{key} does not apply to {config.algorithm}, since engines build that from the "
                "target's config. Remove it, or change draft.algorithm."
            )
    return replace(config, depth=section.depth or config.depth)


def resolve_objective(section: LossSection, algorithm: str) -> Objective:
    defaults = config_class(algorithm).defaults
    weighting = section.weighting or ("decay" if section.decay else defaults.weighting)
    floor = section.dpace_floor if weighting == "dpace" else None
    return Objective(
        section.terms or defaults.terms, section.decay or defaults.decay, floor, section.extra_weight
    )


def default_aux_layers(kind: type[DraftConfig], target_layers: int, count: int) -> tuple[int, ...]:
    """The algorithm's usual boundaries. A target too shallow for them gets an even spread."""
    layers = kind.usual_aux_layers(target_layers, count)
    if layers != sorted(set(layers)) or not 1 <= layers[0] <= layers[-1] < target_layers:
        layers = sorted({max(1, (index + 1) * (target_layers - 1) // count) for index in range(count)})
    return tuple(layers)


def _derive(
    kind: type[DraftConfig], section: DraftSection, target: TargetInfo, tokenizer: Any
) -> DraftConfig:
    """A dense decoder like the target's, without its experts, latent or linear attention."""
    defaults, width = kind.defaults, target.hidden_size
    layers = section.layers or defaults.layers
    heads = target.setting("num_attention_heads", 0)
    kv_heads = target.setting("num_key_value_heads") or heads
    has_plain_attention = heads and not any(map(target.setting, _LATENT_KEYS))
    # transformers refuses a Llama config, which is that of a draft without qk_norm, unless
    # the heads divide the width.
    if has_plain_attention and (defaults.config.get("qk_norm") or width % heads == 0):
        head_dim = target.setting("head_dim") or width // heads
    else:
        head_dim = next(size for size in (128, 64, 32, 16, 8, 4, 2) if width % size == 0)
        heads = width // head_dim
        kv_heads = next(count for count in (8, 4, 2, 1) if heads % count == 0)
    has_experts = any(target.setting(key) for key in _EXPERT_KEYS)
    dense_size = None if has_experts else target.setting("intermediate_size")
    has_mask = "mask_token_id" in defaults.options
    return kind(
        depth=defaults.depth,
        target_layers=target.layers,
        target_hidden_size=width,
        aux_layers=default_aux_layers(kind, target.layers, defaults.aux_states or layers),
        vocab_size=target.vocab_size,
        draft_vocab_size=min(defaults.vocab_size or target.vocab_size, target.vocab_size),
        hidden_size=width,
        intermediate_size=dense_size if isinstance(dense_size, int) else 3 * width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=target.setting("rms_norm_eps", 1e-6),
        rope=_derive_rope(target.setting("rope_parameters", {})),
        max_positions=target.setting("max_position_embeddings", 32768),
        windows=(None,) * layers,
        mask_token_id=_mask_token(tokenizer, target) if has_mask and section.mask_token_id is None else None,
        **defaults.config,
    )


def _derive_rope(rope: dict[str, Any]) -> dict[str, Any]:
    rope = rope.get("full_attention") or rope
    plain = {"rope_type": "default", "rope_theta": rope.get("rope_theta") or 10000.0}
    # Latent attention's YaRN also rescales the scores, which a plain decoder does not.
    if rope.get("rope_type") not in set(ROPE_TYPES) - {"default"} or "mscale_all_dim" in rope:
        return plain
    dropped = ("partial_rotary_factor", "mrope_section", "mrope_interleaved", "type")
    return {key: value for key, value in rope.items() if key not in dropped}


def _mask_token(tokenizer: Any, target: TargetInfo) -> int:
    spare_row = len(tokenizer) if len(tokenizer) < target.vocab_size else None
    named = tokenizer.get_added_vocab().get("<|MASK|>")
    special = (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id)
    for token in (named, tokenizer.mask_token_id, spare_row, *special):
        if token is not None:
            return token
    raise UserError("The tokenizer has no spare or special token to use as a mask. Set draft.mask_token_id.")
