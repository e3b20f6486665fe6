"""Tiny random drafts of every kind, and a way to get their logits."""

from dataclasses import replace

import torch

from draftsmith.models.registry import config_class, tensor_shapes
from draftsmith.target.teacher import Teacher

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 512}
BLOCK = {"qk_norm": True, "mask_token_id": 258, "windows": (None, None), "aux_layers": (2, 4)}
KINDS = {
    "eagle3": {"own_head": True},
    "dflash": BLOCK,
    "dflash2": BLOCK | {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4},
    "dspark": BLOCK | {"sample_from_anchor": True, "markov_rank": 8},
}
PRUNED = {"own_head": True, "draft_vocab_size": 100}

# By the engines that serve them.
PORTABLE = {
    "eagle3": {},
    "eagle3-pruned": PRUNED | {"fc_norm": True, "norm_output": True, "rope": YARN},
    "eagle3-borrowed-head": {"own_head": False, "norm_before_fc": True, "aux_layers": (1, 2, 4, 5)},
    "eagle3-deep": {"windows": (12, 12), "rope": YARN | {"partial_rotary_factor": 0.5}},
    "dflash": {},
    "dflash-sliding": {"windows": (12, None), "rope": YARN, "attention_bias": True},
    "dflash-own-head": {
        "own_head": True,
        "own_mask_embedding": True,
        "interleaved_rope": True,
        "causal": True,
    },
    "dflash2": {},
    "dspark": {},
    "dspark-fill-in": {"sample_from_anchor": False, "confidence_with_markov": False},
}
VLLM_ONLY = {
    "eagle3-qwen3": {"qk_norm": True, "norm_before_residual": True, "own_embedding": True},
    "dflash-anchor-first": {"sample_from_anchor": True},
    "dspark-pruned": PRUNED,
}
SGLANG_ONLY = {
    "dspark-gated": {"markov_head_type": "gated"},
    "dspark-rnn": {"markov_head_type": "rnn", "confidence_head": False},
}
VARIANTS = PORTABLE | VLLM_ONLY | SGLANG_ONLY | {"dflash-unequal-windows": {"windows": (12, 20)}}


def make_config(name, target, **changes):
    algorithm = name.split("-")[0]
    config = config_class(algorithm)(
        depth=4,
        target_layers=target.layers,
        target_hidden_size=target.hidden_size,
        aux_layers=(1, 3, 4),
        vocab_size=target.vocab_size,
        draft_vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=48,
        heads=4,
        kv_heads=2,
        head_dim=32,
        norm_eps=1e-5,
        rope={"rope_type": "default", "rope_theta": 5e5},
        max_positions=2048,
        windows=(None,),
        qk_norm=False,
    )
    return replace(config, **KINDS[algorithm] | VARIANTS[name] | changes)


def make_teacher(target):
    generator = torch.Generator().manual_seed(0)
    return Teacher(*torch.randn(2, target.vocab_size, target.hidden_size, generator=generator))


def make_tensors(config, teacher):
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: torch.randn(shape, generator=generator) * 0.2 + ("norm" in name)
        for name, shape in tensor_shapes(config).items()
    }
    if config.own_embedding and config.hidden_size == config.target_hidden_size:
        tensors["embed_tokens.weight"] += teacher.embedding
    if config.is_pruned:
        kept = torch.randperm(config.vocab_size, generator=generator)[: config.draft_vocab_size].sort().values
        tensors["d2t"] = kept - torch.arange(len(kept))
    return tensors


@torch.no_grad()
def drafted_logits(draft, aux, tokens, anchor):
    """[depth, vocab] for the round after `tokens[anchor]`, fed the true tokens."""
    rows = []

    def draw(logits):
        rows.append(logits)
        return tokens[anchor + len(rows)]

    draft.propose(draft.extend(None, aux[:anchor], tokens[1 : anchor + 1]), tokens[anchor], draw)
    return torch.stack(rows)
