"""The same step in speculators 0.9.0: its model, its loss and AdamW, with features already in place."""

from collections.abc import Callable

import numpy as np
import torch
from transformers import LlamaConfig, Qwen3Config

from benchmarks import workloads
from draftsmith.models.config import DraftConfig
from draftsmith.target.info import TargetInfo

LOSSES = {"eagle3": "kl_div", "dflash": "ce", "dflash2": "ce", "dspark": '{"ce": 0.1, "tv": 0.9}'}
CLASSES = {"eagle3": "Eagle3", "dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}


def speculators_step(
    config: DraftConfig, info: TargetInfo, workload: workloads.Workload, device: torch.device
) -> Callable[[], dict]:
    from speculators.losses import resolve_loss_config

    is_gpu = device.type == "cuda"
    with device:
        model = _build(config, "simple_flex_attention" if is_gpu else "sdpa")
    for table in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(table.weight, std=0.02)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    # On a CPU its masks are dense, so it is fastest on one document at a time. On a GPU, two fit.
    at_once = (
        1
        if not is_gpu
        else workload.documents
        if config.algorithm == "eagle3"
        else min(2, workload.documents)
    )
    part = workloads.Workload(1, at_once, workload.turns, workload.anchors)
    pack = workloads.make_pack(part, np.random.default_rng(0))
    features = workloads.make_features(len(pack.tokens), len(config.aux_layers), info, device)
    arrays = {
        "input_ids": pack.tokens,
        "loss_mask": pack.mask,
        "position_ids": pack.positions,
        "document_ids": pack.samples.repeat(pack.lengths),
    }
    inputs = {name: torch.as_tensor(array, device=device)[None] for name, array in arrays.items()}
    inputs |= {"hidden_states": features.aux[None], "verifier_last_hidden_states": features.final[None]}
    kind = "fused" if is_gpu else "eager"
    inputs["loss_config"] = resolve_loss_config(LOSSES[config.algorithm], kind)
    if config.algorithm in ("dflash2", "dspark"):
        inputs["tv_loss_fn"] = resolve_loss_config("tv", kind)["tv"][0]
    is_eagle3 = config.algorithm == "eagle3"
    inputs |= {"ttt_steps": config.depth} if is_eagle3 else {"max_anchors": workload.anchors * at_once}
    passes = workload.packs_per_step * workload.documents // at_once

    def step() -> dict:
        for _ in range(passes):
            with torch.autocast(device.type, torch.bfloat16):
                _, loss, _ = model(**inputs)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"tokens": passes * len(pack.tokens)}

    return step


def _build(config: DraftConfig, attention: str) -> torch.nn.Module:
    import speculators

    is_eagle3 = config.algorithm == "eagle3"
    decoder = (LlamaConfig if is_eagle3 else Qwen3Config)(
        num_hidden_layers=config.layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.max_positions,
    )
    decoder._attn_implementation = attention
    serving = speculators.SpeculatorsConfig(
        algorithm=config.algorithm,
        default_proposal_method="greedy",
        proposal_methods=[speculators.proposals.GreedyTokenProposalConfig()],
        verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
    )
    settings = {"transformer_layer_config": decoder, "speculators_config": serving}
    settings["draft_vocab_size"] = config.draft_vocab_size
    if is_eagle3:
        settings |= {"eagle_aux_hidden_state_layer_ids": list(config.aux_layers), "norm_output": True}
    else:
        settings |= {"aux_hidden_state_layer_ids": list(config.aux_layers), "block_size": config.slots}
        settings |= {"mask_token_id": config.mask_token_id, "sample_from_anchor": config.sample_from_anchor}
    name = CLASSES[config.algorithm]
    return getattr(speculators, f"{name}DraftModel")(
        getattr(speculators, f"{name}SpeculatorConfig")(**settings)
    )
