"""Other trainers' caches, written here to their published layouts from plain transformers."""

import gzip
import io
import json
import struct

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from draftsmith.data.corpus import prepare
from draftsmith.errors import UserError
from draftsmith.features.backends import open_source
from draftsmith.features.final_only import FinalOnlySource
from draftsmith.run.pipeline import train
from draftsmith.target.info import CaptureSpec, read_target
from tests.features.helpers import assert_features, losses_of, opened, reference_states, scattered
from tests.runs import recipe_with

LAYERS = [1, 3, 5]


@pytest.fixture(scope="module")
@torch.no_grad()
def samples(shared_recipe_file, tiny_target):
    """The first has nothing to learn from, and so is dropped."""
    corpus, model = (
        prepare(recipe_with(shared_recipe_file)),
        AutoModelForCausalLM.from_pretrained(tiny_target),
    )
    made, before_norm = [], []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0][0]))
    for index in range(8):
        tokens, mask = (
            torch.tensor(corpus.tokens(index)),
            torch.tensor(corpus.mask(index)).long() * bool(index),
        )
        states = model(tokens[None], output_hidden_states=True).hidden_states
        aux = torch.cat([states[layer][0] for layer in LAYERS], 1)
        made.append(
            {"tokens": tokens, "mask": mask, "aux": aux, "final": states[-1][0], "raw": before_norm[-1]}
        )
    return made


def write_specforge(folder, samples, aux="aux_hidden_state", final="hidden_state"):
    (folder / "rows_0-2000").mkdir(parents=True)
    for index, sample in enumerate(samples):
        saved = {"input_ids": sample["tokens"], "loss_mask": sample["mask"], aux: sample["aux"][None]}
        torch.save(saved | ({final: sample["final"][None]} if final else {}), file := io.BytesIO())
        suffix, content = (".gz", gzip.compress(file.getvalue())) if index % 2 else ("", file.getvalue())
        (folder / "rows_0-2000" / f"data_{3 * index}.ckpt{suffix}").write_bytes(content)


def write_speculators(folder, samples, fp8=False):
    datasets = pytest.importorskip("datasets")
    rows = [{"input_ids": s["tokens"].tolist(), "loss_mask": s["mask"].tolist()} for s in samples]
    datasets.Dataset.from_list([rows[3], *rows]).with_format("torch").save_to_disk(
        folder
    )  # row 0 has no file
    (folder / "hidden_states").mkdir()
    for row, sample in enumerate(samples, 1):
        states = torch.cat([sample["aux"], sample["raw"]], 1).unflatten(1, (4, -1))
        saved = {"token_ids": sample["tokens"], "hidden_states": states}
        if fp8:
            saved["hidden_states_scales"] = scales = states.abs().amax((1, 2), keepdim=True) / 448
            saved["hidden_states"] = (states / scales).to(torch.float8_e4m3fn)
        save_file(saved, folder / f"hidden_states/hs_{row}.safetensors")


def write_deepspec(folder, samples):
    folder.mkdir()
    shards, index = [b"", b""], b""
    for number, s in enumerate(samples):
        shard, offsets = number % 2, []
        ones = torch.ones_like(s["mask"])
        for field in (
            s["tokens"].int(),
            ones.byte(),
            s["mask"].byte(),
            s["aux"].bfloat16(),
            s["final"].bfloat16(),
        ):
            offsets.append(len(shards[shard]))
            shards[shard] += field.view(torch.uint8).numpy().tobytes()
        index += struct.pack("<QIIQQQQQ", number, shard, len(ones), *offsets)
    for number, content in enumerate(shards):
        (folder / f"shard-{number:05d}.bin").write_bytes(content)
    (folder / "samples.idx").write_bytes(index)
    manifest = {"version": 2, "num_samples": len(samples), "hidden_size": 32, "target_layer_ids": [0, 2, 4]}
    (folder / "manifest.json").write_text(json.dumps(manifest))


WRITERS = {
    "specforge-eagle3": write_specforge,
    "specforge-dspark": lambda *given: write_specforge(*given, "hidden_states", "target_last_hidden_states"),
    "speculators": write_speculators,
    "speculators-fp8": lambda *given: write_speculators(*given, fp8=True),
    "deepspec": write_deepspec,
}


@pytest.fixture
def peer(tmp_path):
    return tmp_path / "peer"


def reading(peer):
    return ["engine.backend=cache", f"data.train={peer}", f"draft.aux_layers={LAYERS}"]


@pytest.mark.parametrize("layout", WRITERS)
def test_the_states_read_are_the_targets_even_when_samples_are_cut(layout, samples, recipe_file, peer):
    WRITERS[layout](peer, samples)
    recipe = recipe_with(recipe_file, *reading(peer), "data.max_length=60")
    opening, corpus = opened(recipe)
    assert len(corpus.lengths) == 7 and corpus.summary["dropped"] == 1 and corpus.summary["cut"]
    request = scattered(corpus.pack([6, 0, 3, 2]))
    states = reference_states(recipe, request.pack, LAYERS)
    with opening as source:
        features = source.request(request)()
    if layout == "deepspec":
        assert_features(features, request, states.bfloat16(), atol=1e-3, rtol=1e-2)
    elif layout == "speculators-fp8":
        assert_features(features, request, states, atol=1e-3, rtol=0.12)
    else:
        assert_features(features, request, states)


@pytest.mark.parametrize(("layout", "tolerance"), [("speculators", 1e-4), ("deepspec", 1e-2)])
def test_training_from_one_gives_the_losses_of_the_target_on_its_tokens(
    layout, tolerance, samples, recipe_file, peer
):
    WRITERS[layout](peer, samples)
    rows = [{"input_ids": s["tokens"].tolist(), "loss_mask": s["mask"].tolist()} for s in samples]
    recipe_file.with_name("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert losses_of(recipe_file, "cached", *reading(peer)) == pytest.approx(
        losses_of(recipe_file, "local"), rel=tolerance
    )


def test_a_draft_that_reads_the_final_state_needs_no_aux_layers(samples, recipe_file, peer):
    write_speculators(peer, samples)
    recipe = recipe_with(recipe_file, *reading(peer), "draft.aux_layers=null")
    corpus, spec = prepare(recipe), CaptureSpec(read_target(recipe.target), ())
    request = scattered(corpus.pack([6, 0, 3, 2]))
    with open_source(recipe, spec, corpus, torch.device("cpu"), False) as source:
        features = FinalOnlySource(source).request(request)()
    assert_features(features, request, reference_states(recipe, request.pack, []).expand(-1, 2, -1))


def test_a_cache_without_final_states_serves_hard_labels_only(samples, recipe_file, peer):
    write_specforge(peer, samples, "hidden_states", None)
    with pytest.raises(UserError, match=r"data_\d+\.ckpt.* lacks 'target_last_hidden_states'"):
        train(recipe_with(recipe_file, *reading(peer)))
    hard = ["draft.algorithm=dflash", "draft.layers=1", "loss.terms={ce: 1}"]
    losses = losses_of(recipe_file, "hard", *reading(peer), *hard)
    assert losses[-2] < losses[0]


def test_a_missing_field_or_wrong_layers_are_named_before_training(samples, recipe_file, peer, tmp_path):
    def refused(message, *overrides):
        with pytest.raises(UserError, match=message):
            train(recipe_with(recipe_file, *reading(peer), *overrides))

    write_specforge(peer, samples)
    refused("does not record which layers", "draft.aux_layers=null")
    refused("96 values a token, not 2 layers", "draft.aux_layers=[1,3]")
    path = peer / "rows_0-2000/data_6.ckpt"
    torch.save({key: value for key, value in torch.load(path).items() if key != "loss_mask"}, path)
    refused(f"{path} lacks 'loss_mask'")
    path.write_bytes(path.read_bytes()[:100])
    refused(f"{path} is damaged")

    write_deepspec(tmp_path / "deep", samples)
    refused(r"Set draft.aux_layers=\[1, 3, 5\]", f"data.train={tmp_path}/deep", "draft.aux_layers=[2,3,5]")
    (tmp_path / "deep/shard-00001.bin").write_bytes(b"short")
    refused("shard-00001.bin is damaged", f"data.train={tmp_path}/deep")

    write_speculators(tmp_path / "arrow", samples)
    path = tmp_path / "arrow/hidden_states/hs_4.safetensors"
    save_file({"token_ids": samples[0]["tokens"]}, path)
    refused("'token_ids' of .*hs_4.safetensors are not those of row 4", f"data.train={tmp_path}/arrow")
    save_file({"token_ids": samples[3]["tokens"]}, path)
    refused("hs_4.safetensors lacks 'hidden_states'", f"data.train={tmp_path}/arrow")
