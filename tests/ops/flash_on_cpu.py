"""torch's variable-length flash operators for a CPU, from their definition, with CUDA's input checks."""

from contextlib import contextmanager
from itertools import pairwise

import torch


@contextmanager
def flash_on_cpu():
    """Yields a list that gains an item at each forward call."""
    calls = []

    def forward(q, k, v, q_edges, k_edges, most_q, most_k, dropout, is_causal, with_mask, **options):
        scores, _ = _scores(q, k, v, q_edges, k_edges, most_q, most_k, is_causal, **options)
        output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(v, q))
        calls.append(len(q))
        return output.to(q.dtype).contiguous(), scores.logsumexp(-1), *torch.empty(3, 0)

    def backward(grad, q, k, v, output, lse, q_edges, k_edges, most_q, most_k, _, is_causal, *rng, **options):
        assert grad.stride(-1) == output.stride(-1) == 1 and lse.is_contiguous() and len(rng) == 2
        scores, scale = _scores(q, k, v, q_edges, k_edges, most_q, most_k, is_causal, **options)
        grad, weights = grad.float(), (scores - lse[..., None]).exp()
        weights_grad = torch.einsum("qhd,khd->hqk", grad, _for_each_head(v, q))
        scores_grad = weights * (weights_grad - (grad * output).sum(-1).t()[..., None]) * scale
        q_grad = torch.einsum("hqk,khd->qhd", scores_grad, _for_each_head(k, q))
        k_grad, v_grad = (
            torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (k.shape[1], -1)).sum(2)
            for pair in ((scores_grad, q.float()), (weights, grad))
        )
        return q_grad.to(q.dtype), k_grad.to(q.dtype), v_grad.to(q.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _for_each_head(tensor, queries):
    return tensor.float().repeat_interleave(queries.shape[1] // tensor.shape[1], 1)


def _scores(
    q, k, v, q_edges, k_edges, most_q, most_k, is_causal, window_size_left, window_size_right, scale=None
):
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and k.shape == v.shape
    assert q_edges.dtype == k_edges.dtype == torch.int32 and (q_edges[-1], k_edges[-1]) == (len(q), len(k))
    assert q_edges.diff().max() <= most_q and k_edges.diff().max() <= most_k
    assert is_causal and window_size_right == 0
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for rows, span in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        back = (torch.arange(*rows) - rows[1])[:, None] - (torch.arange(*span) - span[1])
        visible[slice(*rows), slice(*span)] = (back >= 0) & (
            (back <= window_size_left) | (window_size_left < 0)
        )
    scale = scale or q.shape[-1] ** -0.5
    scores = torch.einsum("qhd,khd->hqk", q.float(), _for_each_head(k, q)) * scale
    return scores.masked_fill(~visible, -torch.inf), scale
