import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftsmith.ends import load_ends
from draftsmith.errors import UserError
from draftsmith.recipe import TargetSection
from draftsmith.spec import find_decoder, read_target
from tests import tiny
from tests.families import FAMILIES, save_family


def ends_of(folder):
    return load_ends(TargetSection(model=str(folder)), "cpu")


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


def test_the_fingerprint_follows_the_weights_and_only_needed_shards_are_read(tiny_target, tmp_path):
    model, whole = AutoModelForCausalLM.from_pretrained(tiny_target), ends_of(tiny_target)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    middle = [
        path
        for path in (tmp_path / "sharded").glob("*.safetensors")
        if all(".layers." in key and key.split(".")[2] not in "05" for key in load_file(path))
    ]
    for path in middle:
        path.unlink()
    sharded = ends_of(tmp_path / "sharded")
    assert middle and sharded.fingerprint == whole.fingerprint
    assert torch.equal(sharded.teacher.head, model.lm_head.weight)


@pytest.mark.parametrize("changed", [0, -1, "rope"])
def test_a_tuned_layer_or_other_rotary_settings_change_the_fingerprint(changed, tiny_target, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_target)
    if changed == "rope":
        model.config.rope_parameters |= {"rope_type": "linear", "factor": 4.0}
    else:
        model.model.layers[changed].self_attn.q_proj.weight.data += 1e-3  # as a merged adapter would
    model.save_pretrained(tmp_path)
    assert ends_of(tmp_path).fingerprint != ends_of(tiny_target).fingerprint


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
