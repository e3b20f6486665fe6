"""A draft rotates as transformers' own models do."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.glm import modeling_glm as glm
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama

from draftsmith.models.registry import build_empty
from draftsmith.models.resolve import resolve_config
from draftsmith.models.rotary import Rotary, rotate
from draftsmith.recipe.schema import DraftSection
from draftsmith.target.info import TargetInfo
from tests import tiny
from tests.models import cases

POSITIONS = torch.tensor([0, 1, 7, 500, 4095])
PLAIN = {"rope_type": "default", "rope_theta": 1e6}
SCALED = PLAIN | {"factor": 4.0, "original_max_position_embeddings": 1024}
YARN = SCALED | {"rope_type": "yarn"}
FAMILIES = {
    "llama": (llama, llama.LlamaRotaryEmbedding),
    "gpt_neox": (neox, neox.GPTNeoXRotaryEmbedding),
    "glm": (glm, glm.GlmRotaryEmbedding),  # in interleaved pairs
}


def assert_rotates_as(rotary, family, rope):
    module, embedding = FAMILIES[family]
    shape = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "max_position_embeddings": 4096}
    config = AutoConfig.for_model(family, rope_parameters=dict(rope), **shape)
    heads = torch.randn(1, 4, len(POSITIONS), 16, generator=torch.Generator().manual_seed(0))
    expected, _ = module.apply_rotary_pos_emb(heads, heads, *embedding(config)(heads, POSITIONS[None]))
    ours = rotate(heads[0].transpose(0, 1), rotary(POSITIONS), family == "glm")
    torch.testing.assert_close(ours, expected[0].transpose(0, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", PLAIN),
        ("llama", YARN),
        ("llama", YARN | {"truncate": False, "beta_fast": 16.0, "attention_factor": 1.2}),
        ("llama", SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("llama", PLAIN | {"rope_type": "linear", "factor": 8.0}),
        ("gpt_neox", PLAIN | {"partial_rotary_factor": 0.25}),
        ("glm", PLAIN | {"partial_rotary_factor": 0.5}),
    ],
)
def test_each_kind_of_rotation(family, rope):
    assert_rotates_as(Rotary(cases.make_config("eagle3", rope=rope)), family, rope)


def test_settings_nested_by_layer_type_survive_the_meta_device_and_a_cast():
    nested = {"full_attention": dict(YARN), "sliding_attention": PLAIN | {"rope_theta": 1e4}}
    shape = tiny.SHAPE | {"head_dim": 16, "max_position_embeddings": 4096}
    target = TargetInfo(
        "nested", AutoConfig.for_model("gemma3_text", rope_parameters=nested, **shape), torch.float32
    )
    draft = build_empty(resolve_config(DraftSection(), target, None)).to_empty(device="cpu").bfloat16()
    assert_rotates_as(draft.rotary, "llama", YARN)
