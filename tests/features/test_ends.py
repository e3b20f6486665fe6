import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import find_decoder, read_target
from tests import tiny
from tests.families import FAMILIES, save_family


def ends_of(folder):
    return load_embedding_and_head(TargetSection(model=str(folder)), "cpu")


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_ends_alone_give_the_models_logits_from_its_last_layer(family, tmp_path):
    folder = save_family(family, tmp_path)
    model, last = AutoModelForCausalLM.from_pretrained(folder), []
    _, layers = find_decoder(model, read_target(TargetSection(model=folder)))
    layers[-1].register_forward_hook(lambda _, __, output: last.append(output[0].reshape(9, -1)))
    logits, ends = model(torch.arange(9)[None]).logits[0], ends_of(folder)
    torch.testing.assert_close(ends.teacher.logits(ends.norm(last[0])), logits)
    assert torch.equal(ends.teacher.embedding, model.get_input_embeddings().weight)


def test_the_weights_are_those_that_transformers_would_load(tiny_target, tmp_path):
    model, folder = AutoModelForCausalLM.from_pretrained(tiny_target), tmp_path / "target"
    model.save_pretrained(folder, max_shard_size="40KB")
    sharded = ends_of(folder)
    assert sharded.fingerprint == ends_of(tiny_target).fingerprint
    assert torch.equal(sharded.teacher.head, model.lm_head.weight)

    other = tiny.save_target(tmp_path / "other", seed=1)
    shutil.copy(other / "model.safetensors", folder)  # beside the shards and their index
    whole = ends_of(folder)
    assert whole.fingerprint == ends_of(other).fingerprint != sharded.fingerprint
    assert torch.equal(whole.teacher.head, AutoModelForCausalLM.from_pretrained(folder).lm_head.weight)


@pytest.mark.parametrize("fault", ["quantised", "lacks"])
def test_a_quantised_or_missing_head_is_refused(tmp_path, fault):
    path = tiny.save_target(tmp_path) / "model.safetensors"
    weights = load_file(path)
    head = weights.pop("lm_head.weight")
    if fault == "quantised":
        weights["lm_head.weight"] = head.to(torch.float8_e4m3fn)
    save_file(weights, path)
    with pytest.raises(UserError, match=f"{fault}.*lm_head"):
        ends_of(tmp_path)
