"""Build tiny drafts with another trainer's own classes; save each, and its logits for one round.

Runs in `.venv-peers`: peer_drafts.py speculators|specforge FOLDER. FOLDER/inputs.pt holds the inputs.
"""

import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from transformers import LlamaConfig, Qwen3Config

FOLDER = Path(sys.argv[2])
INPUTS = torch.load(FOLDER / "inputs.pt", weights_only=True)
TOKENS, AUX, ANCHOR = INPUTS["tokens"][None], INPUTS["aux"][None], INPUTS["anchor"]
EMBEDDING, HEAD = INPUTS["embedding"], INPUTS["head"]
VOCAB, WIDTH = HEAD.shape
KEPT = torch.arange(0, VOCAB, 3)
STEPS, SLOTS, MASK = 3, 5, 258
DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "attn_implementation": "eager",
}
PLAIN = {"rope_type": "default", "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MARKOV = {"markov_rank": 8, "enable_confidence_head": True, "confidence_head_with_markov": True}


def decoder(kind, layers, rope=PLAIN, **keys):
    return kind(**DECODER, num_hidden_layers=layers, rope_parameters=dict(rope), **keys)


def randomise(model):
    """Fresh models have unit norms and identity parts, which would hide a swapped tensor."""
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    if hasattr(model, "embed_tokens"):
        model.embed_tokens.weight.copy_(EMBEDDING)
    if getattr(model, "d2t", None) is not None and len(model.d2t) < VOCAB:
        model.d2t.copy_(KEPT - torch.arange(len(KEPT)))
        model.t2d.copy_(torch.isin(torch.arange(VOCAB), KEPT))
    return model.eval()


def over_target_ids(logits, ids):
    return torch.full((len(logits), VOCAB), -torch.inf).scatter(1, ids.expand_as(logits), logits)


def vocabulary_of(logits):
    return KEPT if logits.shape[-1] < VOCAB else torch.arange(VOCAB)


def speculators_model(algorithm, layers, draft_vocab_size=VOCAB, tokens=STEPS, **keys):
    from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    section = SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=tokens)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    kind = SpeculatorModel.registry[algorithm]
    keys |= {"transformer_layer_config": layers, "draft_vocab_size": draft_vocab_size}
    return randomise(kind(kind.config_class(speculators_config=section, **keys)))


def speculators_eagle3(layers, **keys):
    model = speculators_model("eagle3", layers, eagle_aux_hidden_state_layer_ids=[1, 3, 4], **keys)
    steps = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0, ANCHOR - 1]))
    model(AUX[:, :-1], TOKENS[:, 1:], torch.zeros_like(TOKENS[:, 1:]), ttt_steps=STEPS)
    return model, over_target_ids(torch.stack(steps), vocabulary_of(steps[0]))


def speculators_block(algorithm, layers, sample_from_anchor=False, **keys):
    depth = SLOTS - (not sample_from_anchor)
    keys |= {"aux_hidden_state_layer_ids": [1, 3, 4], "block_size": SLOTS, "mask_token_id": MASK}
    model = speculators_model(algorithm, layers, tokens=depth, sample_from_anchor=sample_from_anchor, **keys)
    if not model.use_draft_vocab:
        model.lm_head.weight.copy_(HEAD)
    is_anchor = torch.arange(TOKENS.shape[1])[None] == ANCHOR
    hidden, logits, *_ = model._backbone_forward(
        AUX, TOKENS, is_anchor, AUX[..., :WIDTH], torch.zeros_like(TOKENS), max_anchors=1
    )
    hidden, logits, previous = hidden[:, -depth:], logits[:, -depth:], TOKENS[:, ANCHOR : ANCHOR + depth]
    ids = vocabulary_of(logits)
    if algorithm == "dspark":
        logits = logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    if algorithm == "dflash2":
        (ids,), logits = model.candidate_selector.select(logits, hidden, previous)
    return model, over_target_ids(logits[0], ids)


def speculators_cases():
    def sliding():  # wider than the context, because that trainer ends a window elsewhere than the engines
        kinds = ["sliding_attention", "full_attention"]
        return decoder(Qwen3Config, 2, layer_types=kinds, sliding_window=64, use_sliding_window=True)

    norms = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
    selector = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4}
    pruned = {"draft_vocab_size": len(KEPT)}
    yield "eagle3", speculators_eagle3(decoder(LlamaConfig, 1, LLAMA3), **norms, **pruned)
    yield "eagle3-qwen3", speculators_eagle3(decoder(Qwen3Config, 2, attention_bias=True), fc_norm=True)
    yield "dflash", speculators_block("dflash", decoder(Qwen3Config, 2, YARN))
    yield "dflash-sliding", speculators_block("dflash", sliding(), **pruned)
    yield "dflash2", speculators_block("dflash2", sliding(), **selector)
    yield "dspark", speculators_block("dspark", decoder(Qwen3Config, 2), True, **MARKOV, **pruned)
    yield "dspark-gated", speculators_block("dspark", sliding(), markov_head_type="gated", **MARKOV)
    yield "dspark-rnn", speculators_block("dspark", sliding(), True, markov_head_type="rnn", **MARKOV)


def specforge_eagle3(rope, **keys):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    layers = {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]}
    config = decoder(LlamaConfig, 1, rope, eagle_config=layers, ttt_length=STEPS, **keys)
    model = randomise(LlamaForCausalLMEagle3(config))
    state, cache, steps = model.project_hidden_states(AUX[:, :ANCHOR]), [[], []], []
    causal = torch.full((1, 1, ANCHOR, ANCHOR), -torch.inf).triu(1)
    for step in range(STEPS):
        embedded = model.embed_input_ids(TOKENS[:, step + 1 : step + 1 + ANCHOR])
        state = model.backbone(embedded, state, cache, causal, torch.arange(ANCHOR)[None])
        steps.append(model.compute_logits(state)[0, -1])
    return model, over_target_ids(torch.stack(steps), vocabulary_of(steps[0]))


def specforge_block(rope=PLAIN, **heads):
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dspark import DSparkDraftModel

    section = {"mask_token_id": MASK, "target_layer_ids": [0, 2, 3], **heads}
    config = decoder(Qwen3Config, 2, rope, block_size=SLOTS, num_target_layers=6, dflash_config=section)
    model = randomise((DSparkDraftModel if heads else DFlashDraftModel)(config))
    block = torch.tensor([[TOKENS[0, ANCHOR]] + [MASK] * (SLOTS - 1)])
    hidden = model(
        torch.arange(ANCHOR + SLOTS)[None],
        attention_mask=torch.ones(1, 1, SLOTS, ANCHOR + SLOTS, dtype=torch.bool),
        noise_embedding=EMBEDDING[block],
        target_hidden=AUX[:, :ANCHOR],
    )
    previous = TOKENS[:, ANCHOR : ANCHOR + SLOTS]
    logits = model.apply_logits_head(hidden @ HEAD.T, prev_token_ids=previous, hidden_states=hidden)[0]
    return model, logits if heads else logits[1:]


def specforge_cases():
    yield "eagle3", specforge_eagle3(LLAMA3, draft_vocab_size=len(KEPT))
    yield "eagle3-norms", specforge_eagle3(PLAIN, draft_vocab_size=VOCAB, fc_norm=True, norm_output=True)
    yield "dflash", specforge_block(YARN)
    yield "dspark", specforge_block(**MARKOV)
    yield "dspark-gated", specforge_block(markov_head_type="gated", **MARKOV)
    yield "dspark-rnn", specforge_block(markov_head_type="rnn", **MARKOV)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for case, (draft, logits) in {"speculators": speculators_cases, "specforge": specforge_cases}[
        sys.argv[1]
    ]():
        draft.save_pretrained(FOLDER / case)
        torch.save(logits, FOLDER / f"{case}.pt")
