"""Rewrite a published draft in the portable layout, reading at most two of the target's tensors."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from draftsmith.models.config import DraftConfig
from draftsmith.models.formats.files import WEIGHTS, fetch, read_json
from draftsmith.models.formats.read import drop_shared, read_draft
from draftsmith.models.formats.write import check_destination, write_draft
from draftsmith.recipe import TargetSection
from draftsmith.spec import TargetInfo, read_target

EMBEDDING_NAMES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")
HEAD_NAMES = ("lm_head.weight", "embed_out.weight")


def convert(
    source: str, out: str | Path, target_section: TargetSection, aux_layers: Sequence[int] | None = None
) -> DraftConfig:
    """The weights keep their dtype. Returns the config of the draft as written."""
    check_destination(Path(out))
    target = read_target(target_section)
    checkpoint = read_draft(source, target, aux_layers)
    config = checkpoint.config
    head_names = EMBEDDING_NAMES if getattr(target.config, "tie_word_embeddings", False) else HEAD_NAMES
    checkpoint = drop_shared(
        checkpoint,
        embedding=_target_table(target, EMBEDDING_NAMES) if config.own_embedding else None,
        head=_target_table(target, head_names) if config.own_head and not config.is_pruned else None,
    )
    dtype = checkpoint.tensors["fc.weight"].dtype
    write_draft(out, checkpoint.config, checkpoint.tensors, target, {"Converted from": source}, dtype)
    return checkpoint.config


def _target_table(target: TargetInfo, suffixes: tuple[str, ...]) -> Tensor | None:
    """None if the target has no such table in safetensors; the draft then keeps its own."""
    index = fetch(target.name, f"{WEIGHTS}.index.json") / f"{WEIGHTS}.index.json"
    shards = [WEIGHTS]
    if index.exists():
        shards = sorted(
            {file for name, file in read_json(index)["weight_map"].items() if name.endswith(suffixes)}
        )
    for shard in shards:
        path = fetch(target.name, shard) / shard
        if not path.exists():
            continue
        with safe_open(path, "pt") as weights:
            for name in sorted(weights.keys(), key=len):
                stored = weights.get_slice(name)
                is_table = name.endswith(suffixes) and stored.get_shape() == [target.vocab_size, target.width]
                if is_table and stored.get_dtype() in ("BF16", "F16", "F32"):
                    return weights.get_tensor(name)
    return None
