"""What tells one target from another. Stored work records it, so any change here is a change of format."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig

from draftsmith.atomic import write_whole
from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.lora import Adapter, find_adapter, is_at_hand
from draftsmith.target.settings import layer_configs, setting
from draftsmith.target.weight_files import StoredTensor, WeightFiles, find_config, tensor_bytes

MAX_WHOLE_BYTES = 64 << 10  # a tensor up to this size is read whole
PIECE_BYTES = 1 << 10
PIECES, EXPERT_PIECES = 8, 2  # fewer for experts, which can number 100,000
FIRST_ROWS, LAST_ROWS = 1024, 2048  # of an embedding or head: where special and added tokens lie
THREADS = 32

# Settings that change what the same weights compute, each with the value that means the same as leaving
# it out. They are named, because versions of transformers differ in what else they put in a config.
SETTINGS = {
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "num_experts_per_tok": None,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1,
    "hidden_act": None,
    "hidden_activation": None,
    "rms_norm_eps": None,
    "layer_norm_eps": None,
    "layer_norm_epsilon": None,
    "sliding_window": 0,
    "attention_chunk_size": None,
    "query_pre_attn_scalar": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "logit_scale": 1,
}
ROTARY_SETTINGS = {
    "rope_type": "default",
    "rope_theta": None,
    "partial_rotary_factor": 1,
    "factor": 1,
    "original_max_position_embeddings": None,
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
    "low_freq_factor": None,
    "high_freq_factor": None,
    "short_factor": None,
    "long_factor": None,
}
# Keys of an adapter's config that say nothing beyond its tensors and its base's fingerprint.
ADAPTER_NOTES = ("base_model_name_or_path", "peft_version", "target_modules", "exclude_modules", "revision")
MERGE_RECORD = (
    "merged_lora.json"  # gives a merged model its adapter's fingerprint, for as long as it is unchanged
)

_known: dict[tuple, str] = {}  # by the fingerprint of any base, and the state of the target's files


def fingerprint_target(section: TargetSection) -> str:
    """Of a sample of every tensor, the settings above and the end tokens. It runs no code of the target's."""
    try:
        adapter = find_adapter(section)
        files = adapter.files if adapter else WeightFiles(section.model)
        base = fingerprint_target(adapter.base) if adapter else None
        if (state := (base, files.state())) not in _known:
            _known[state] = _compute_adapted(adapter, base) if adapter else _compute(files)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the target '{section.model}'.\n{error}") from None
    return _known[state]


def find_fingerprint(target: TargetSection | str) -> str | None:
    """None unless the target is a folder, or a Hub id used here before, whose weights can be reached."""
    section = TargetSection(model=target) if isinstance(target, str) else target
    with suppress(UserError):
        if is_at_hand(section.model):
            return fingerprint_target(section)
    return None


def is_newer_than(model: str, path: Path) -> bool:
    """Whether the target's weights here were written after that file. Copying them also makes them so."""
    config = find_config(model)
    weights = [*config.parent.glob("*.safetensors"), *config.parent.glob("*.bin")] if config else []
    return any(file.stat().st_mtime > path.stat().st_mtime for file in weights)


def fingerprint_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Of every byte, with the names, shapes and dtypes."""

    def digest(name: str) -> bytes:
        heading = f"{name} {list(tensors[name].shape)} {tensors[name].dtype}"
        return _digest([heading.encode(), tensor_bytes(tensors[name])]).encode()

    with ThreadPoolExecutor(THREADS) as pool:
        return _digest(pool.map(digest, sorted(tensors)))


def version_1_fingerprint(files: WeightFiles, config: Any, embedding: str, prefix: str) -> str:
    """Of the rotary settings, and the first row of the embedding and of the outer layers' matrices."""
    outer = re.compile(rf"{re.escape(prefix)}\w+\.(0|{config.num_hidden_layers - 1})\.(?!.*experts\.)")
    tensors = files.read_tensors([embedding, *sorted(filter(outer.match, files.shard_of))])
    rotary = json.dumps(setting(config, "rope_parameters"), sort_keys=True)
    first_rows = [tensor_bytes(tensor[:1]) for tensor in tensors.values() if tensor.dim() > 1]
    return _digest([rotary.encode(), *first_rows])


def _compute(files: WeightFiles) -> str:
    config = _text_config(files)
    sample = _sample_hub_weights if files.commit else _sample_weights
    facts = [
        sample(files, getattr(config, "vocab_size", 0)),
        _choose({key: _by_layer(config, key) for key in SETTINGS}, SETTINGS),
        _rotary_settings(setting(config, "rope_parameters", {})),
        _end_tokens(files, config),
    ]
    fingerprint = _digest([json.dumps(facts, sort_keys=True).encode()])
    is_merge = (files.folder / MERGE_RECORD).is_file()
    return files.read_json(MERGE_RECORD).get(fingerprint, fingerprint) if is_merge else fingerprint


def _compute_adapted(adapter: Adapter, base: str | None) -> str:
    """Of what goes into a merge, since machines round its result differently."""
    facts = [
        base,
        fingerprint_tensors(adapter.files.read_all()),
        {key: value for key, value in adapter.settings.items() if value and key not in ADAPTER_NOTES},
        _end_tokens(adapter.files, None),
    ]
    return _digest([json.dumps(facts, sort_keys=True).encode()])


def _text_config(files: WeightFiles) -> Any:
    """With defaults filled in and old spellings translated, so that saving it again changes nothing."""
    try:
        return AutoConfig.from_pretrained(files.folder, trust_remote_code=False).get_text_config(decoder=True)
    except (ValueError, StrictDataclassError):  # only the target's own code knows this config
        whole = files.read_json("config.json")
        values = whole.get("text_config") or whole
        rotary = {"rope_theta": values.get("rope_theta"), **(values.get("rope_scaling") or {})}
        return SimpleNamespace(**{"rope_parameters": rotary} | values)


def _digest(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def _sample_hub_weights(files: WeightFiles, vocab_size: int) -> str:
    """A commit never changes, so the first process to sample it keeps the answer for all others."""
    path = Path(constants.HF_ASSETS_CACHE, "draftsmith", "weights-1", str(files.commit))
    with ExitStack() as stack:
        with suppress(OSError):  # the cache may be read-only
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if path.is_file():
            return path.read_text()
        weights = _sample_weights(files, vocab_size)
        with suppress(OSError):
            write_whole(path, weights.encode())
        return weights


def _sample_weights(files: WeightFiles, vocab_size: int) -> str:
    # A set, so that it does not matter whether a tied head is stored too.
    digests: set[str] = set()
    with ThreadPoolExecutor(THREADS) as pool:
        for shard in files.shards():
            with files.reading(shard), files.byte_ranges(shard) as tensors:
                shares = [tensors[first::THREADS] for first in range(THREADS)]
                digests.update(*pool.map(partial(_sample_tensors, vocab_size=vocab_size), shares))
    return _digest(each.encode() for each in sorted(digests))


def _sample_tensors(tensors: list[StoredTensor], vocab_size: int) -> list[str]:
    digests = []
    for tensor in tensors:
        # A name counts from its layer's number on. Versions of transformers respell what comes before.
        numbers = list(re.finditer(r"\.\d+(?=\.)", tensor.name))
        name = tensor.name[numbers[0].start() :] if numbers else ""
        ranges = _choose_ranges(tensor, EXPERT_PIECES if len(numbers) > 1 else PIECES, vocab_size)
        pieces = [tensor.read(tensor.start + at, size) for at, size in ranges if size]
        digests.append(_digest([f"{name} {list(tensor.shape)} {tensor.size}".encode(), *pieces]))
    return digests


def _choose_ranges(tensor: StoredTensor, pieces: int, vocab_size: int) -> list[tuple[int, int]]:
    """Offsets and sizes in bytes: evenly spaced, from the tensor's first byte to its last."""
    if tensor.size <= MAX_WHOLE_BYTES:
        return [(0, tensor.size)]
    ranges = [((tensor.size - PIECE_BYTES) * piece // (pieces - 1), PIECE_BYTES) for piece in range(pieces)]
    if tensor.shape[0] == vocab_size:
        first, last = (tensor.size * min(rows, vocab_size) // vocab_size for rows in (FIRST_ROWS, LAST_ROWS))
        ranges += [(0, first), (tensor.size - last, last)]
    return ranges


def _by_layer(config: Any, key: str) -> Any:
    """One value, or a list of them if the layers differ."""
    values = [getattr(each, key, None) for each in layer_configs(config)]
    return values[0] if values.count(values[0]) == len(values) else values


def _choose(values: dict[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """JSON may spell one number as 10000 or 10000.0."""
    chosen = {key: values[key] for key in neutral if values.get(key) not in (None, neutral[key])}
    return json.loads(json.dumps(chosen), parse_int=float)


def _rotary_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    """Some families have one set for each kind of layer."""
    by_kind = {kind: _rotary_settings(each) for kind, each in parameters.items() if isinstance(each, dict)}
    return by_kind | _choose(parameters, ROTARY_SETTINGS)


def _end_tokens(files: WeightFiles, text_config: Any) -> list[str]:
    """One set, since a token ends an answer whichever file names it."""
    listed = [files.read_json(name).get("eos_token_id") for name in ("config.json", "generation_config.json")]
    listed += [getattr(text_config, "eos_token_id", None), _tokenizer_end(files)]
    tokens = [token for each in listed for token in (each if isinstance(each, list) else [each])]
    return sorted({str(token) for token in tokens if token is not None})


def _tokenizer_end(files: WeightFiles) -> str | None:
    """The token's id, or its text where the files do not give the id."""
    config = files.read_json("tokenizer_config.json")
    token = config.get("eos_token") or files.read_json("special_tokens_map.json").get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    ids = {added["content"]: number for number, added in config.get("added_tokens_decoder", {}).items()}
    if text and text not in ids:
        tokens = files.read_json("tokenizer.json").get("added_tokens", [])
        ids = {added["content"]: str(added["id"]) for added in tokens}
    return ids.get(text, text)
