"""Target shapes and packs that every trainer is timed on. Weights and hidden states are random."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from draftsmith.data.pack import Pack
from draftsmith.data.schedule import MAX_STEP_TOKENS, MIN_STEP_TOKENS
from draftsmith.features.source import HiddenStates
from draftsmith.models.config import ShippedConfig
from draftsmith.models.registry import config_class
from draftsmith.ops.device import default_device
from draftsmith.recipe.algorithms import ALGORITHMS
from draftsmith.target.info import TargetInfo
from tests import tiny

# Those that any target can have. The others need one that ships them.
SEPARATE_ALGORITHMS = [name for name in ALGORITHMS if not issubclass(config_class(name), ShippedConfig)]
DRAFT_VOCAB = 32000  # Eagle3's. Block drafts use the whole vocabulary.
# layers, width, MLP width, heads, key/value heads, head width, vocabulary
SHAPES = {
    "qwen3-8b": (36, 4096, 12288, 32, 8, 128, 151936),
    "smollm2": (30, 576, 1536, 9, 3, 64, 49152),
    "heads-128": (8, 512, 1024, 8, 2, 128, 4096),
    "heads-256": (8, 512, 1024, 8, 2, 256, 4096),
    "tiny": (8, 32, 64, 2, 1, 16, 32768),
}


@dataclass(frozen=True)
class Workload:
    packs_per_step: int  # beside a peer
    documents: int  # in a pack
    turns: list[tuple[int, int]]  # prompt and answer tokens
    anchors: int  # per document, for block drafts beside a peer
    is_ragged: bool = False  # each document's turns are scaled at random
    tokens_per_step: int = MAX_STEP_TOKENS  # under the default recipe, which goes by the corpus's size
    opening: int = 0  # tokens of the first prompt that all documents share

    @property
    def pack_tokens(self) -> int:
        return self.documents * int(np.sum(self.turns))


WORKLOADS = {
    "chat": Workload(4, 4, [(256, 640), (384, 768)], 512),
    "agent": Workload(4, 1, [(3072, 1024)] * 4, 1024),
    "ragged": Workload(4, 4, [(256, 640), (384, 768)], 512, is_ragged=True),
    "long": Workload(1, 1, [(3072, 1024)] * 32, 8192),
    "small": Workload(1, 2, [(64, 160), (96, 192)], 64, tokens_per_step=MIN_STEP_TOKENS),
    "short": Workload(1, 8, [(96, 32)], 32, is_ragged=True, tokens_per_step=MIN_STEP_TOKENS),
    "system": Workload(4, 8, [(2256, 512)], 512, opening=2000),
    "small-system": Workload(1, 8, [(2064, 64)], 64, tokens_per_step=MIN_STEP_TOKENS, opening=2000),
    "tiny": Workload(1, 2, [(24, 8)], 8, is_ragged=True, tokens_per_step=128),
}


def target_info(shape: str) -> TargetInfo:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    keys += ("num_key_value_heads", "head_dim", "vocab_size")
    config = Qwen3Config(**dict(zip(keys, SHAPES[shape], strict=True)), max_position_embeddings=131072)
    return TargetInfo(shape, config, torch.bfloat16)


def random_target(info: TargetInfo) -> PreTrainedModel:
    with default_device():
        return AutoModelForCausalLM.from_config(info.config, dtype=info.dtype).eval()


def save_target(folder: Path, shape: str) -> None:
    random_target(target_info(shape)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)  # a token for each letter


def write_chats(path: Path, workload: Workload, packs: int, vocab_size: int = DRAFT_VOCAB) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(packs):
            pack = make_pack(workload, random, vocab_size)
            for tokens, mask in zip(pack.documents(), pack.split(1 * pack.mask), strict=True):
                print(json.dumps({"input_ids": tokens.tolist(), "loss_mask": mask.tolist()}), file=file)


def make_pack(workload: Workload, random: np.random.Generator, vocab_size: int = DRAFT_VOCAB) -> Pack:
    masks = []
    for _ in range(workload.documents):
        lengths = np.ravel(workload.turns)
        if workload.is_ragged:
            lengths = (lengths * random.uniform(0.25, 1.75, len(lengths))).astype(int)
        masks.append(np.repeat(np.arange(len(lengths)) % 2, lengths))
    tokens = [random.integers(vocab_size, size=len(mask)) for mask in masks]
    for document in tokens:
        document[: workload.opening] = tokens[0][: workload.opening]
    return Pack.of(range(len(masks)), tokens, masks)


def make_features(rows: int, layers: int, info: TargetInfo, device: torch.device) -> HiddenStates:
    aux, final = (
        torch.randn(rows, n * info.hidden_size, dtype=info.dtype, device=device) for n in (layers, 1)
    )
    return HiddenStates(aux, final)
