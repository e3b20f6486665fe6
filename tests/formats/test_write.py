import errno
import json
import os
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from draftsmith.errors import UserError
from draftsmith.formats import convert, read_draft, write, write_draft
from draftsmith.recipe.schema import TargetSection
from tests import tiny
from tests.distributed.launch import FORKS
from tests.formats.drafts import VARIANTS, make_config, make_tensors
from tests.formats.published import make_published, save


@pytest.fixture
def export(target, teacher, tmp_path):
    def write(name, replaced=None, facts=None, **changes):
        config = make_config(name, target, **changes)
        write_draft(
            tmp_path / "draft", config, make_tensors(config, teacher) | (replaced or {}), target, facts
        )
        return tmp_path / "draft"

    return write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", VARIANTS)
def test_export_is_faithful(name, export, target, teacher):
    config, folder = make_config(name, target), export(name)
    found = read_draft(str(folder), target)
    assert found.config == config
    for key, tensor in make_tensors(config, teacher).items():
        assert torch.equal(found.tensors[key], tensor if key == "d2t" else tensor.bfloat16())

    parsed = AutoConfig.from_pretrained(folder)
    assert parsed.dtype == found.tensors["fc.weight"].dtype == torch.bfloat16
    assert config.rope.items() <= parsed.rope_parameters.items()
    assert parsed.sliding_window == max(filter(None, config.windows), default=None)
    assert json.loads((folder / "config.json").read_text())["rope_theta"] == config.rope["rope_theta"]


def test_vocabulary_map_holds_offsets(export):
    stored = load_file(
        export("eagle3-pruned", {"d2t": torch.tensor([0, 4, 7])}, draft_vocab_size=3) / "model.safetensors"
    )
    assert (stored["d2t"].tolist(), stored["d2t"].dtype) == ([0, 4, 7], torch.int64)
    assert (stored["t2d"].nonzero().flatten().tolist(), stored["t2d"].dtype) == ([0, 5, 9], torch.bool)
    assert (
        not {"d2t", "t2d", "embed_tokens.weight"} & load_file(export("eagle3") / "model.safetensors").keys()
    )


def test_eagle3_layers_are_written_in_both_conventions(export):
    written = json.loads((export("eagle3") / "config.json").read_text())
    assert written["eagle_aux_hidden_state_layer_ids"] == [1, 3, 4]
    assert written["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 2, 3]


@pytest.mark.parametrize(("name", "block_size"), [("dflash", 8), ("dspark-fill-in", 7)])
def test_eight_slots_with_a_silent_anchor_draft_seven(name, block_size, export):
    assert json.loads((export(name, depth=7) / "config.json").read_text())["block_size"] == block_size


@pytest.mark.parametrize(
    ("replaced", "changes", "message"),
    [
        ({"norm.weight": torch.full((32,), torch.inf)}, {}, r"norm\.weight holds NaN or infinite"),
        ({"extra": torch.ones(1)}, {}, "Unknown: 'extra'"),
        ({}, {"qk_norm": False}, "q_norm"),
        ({}, {"aux_layers": (4, 2)}, "cannot hold aux_layers"),
    ],
)
def test_a_failed_export_leaves_the_last_one(replaced, changes, message, export, tmp_path):
    with pytest.raises(UserError, match=message):
        export("dflash", replaced, **changes)
    assert not contents(tmp_path)
    export("dspark")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        export("dflash", replaced, **changes)
    assert contents(tmp_path) == before


def test_a_second_export_replaces_only_what_the_first_wrote(export, target):
    folder = export("dflash-own-head", facts={"Steps": 10})
    (folder / "notes.txt").write_text("mine")
    export("eagle3", facts={"Steps": 20})
    assert {path.name for path in folder.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "notes.txt",
    }
    assert "| Steps | 20 |" in (folder / "README.md").read_text()
    (folder / "README.md").write_text("edited")
    export("dspark")
    assert (folder / "README.md").read_text() == "edited"
    assert read_draft(str(folder), target).config.algorithm == "dspark"


def export_until_killed(folder, config, tensors, target):
    with patch.object(write, "_check_same", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        write_draft(folder, config, tensors, target)


def test_a_killed_export_leaves_nothing_in_the_folder_and_the_next_clears_up(
    export, target, teacher, tmp_path
):
    folder, config = export("dflash"), make_config("dspark", target)
    before = contents(folder)
    child = FORKS.Process(
        target=export_until_killed, args=(folder, config, make_tensors(config, teacher), target)
    )
    child.start()
    child.join(300)
    assert child.exitcode == -signal.SIGKILL and contents(folder) == before
    assert len(list(tmp_path.rglob("model.safetensors"))) == 2

    for parent in (folder, tmp_path):  # where the first release left its copies
        (parent / ".export-a1b2_c3d/draft").mkdir(parents=True)
        (parent / ".export-a1b2_c3d/draft/model.safetensors").touch()
    (tmp_path / ".export-settings").mkdir()
    (tmp_path / ".export-settings/mine").touch()
    export("dflash")
    assert {path.name for path in tmp_path.iterdir()} == {"draft", ".export-settings"}
    assert contents(folder).keys() == before.keys()


def test_a_folder_on_another_mount_is_copied_into_even_after_a_cut_copy(export, target, monkeypatch):
    folder = export("dflash-own-head")
    os.truncate(folder / "model.safetensors", 1000)

    def across_mounts(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "rename", across_mounts)
    monkeypatch.setattr(Path, "replace", across_mounts)
    export("eagle3")
    assert read_draft(str(folder), target).config == make_config("eagle3", target)
    assert {path.name for path in folder.iterdir()} == {"README.md", "config.json", "model.safetensors"}


def test_another_model_is_never_overwritten(export, target, teacher, tmp_path):
    save(tmp_path / "draft", *make_published("dflash-zlab", target, teacher)[:2])
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not from an export by Draftsmith"):
        export("dflash")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_tied", [False, True])
def test_convert_drops_the_targets_tables(is_tied, target, teacher, tmp_path):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", **tiny.SHAPE, tie_word_embeddings=is_tied)
    )
    model.save_pretrained(tmp_path / "target", max_shard_size="10GB" if is_tied else "100KB")
    config_json, stored, config, _ = make_published("dspark-deepspec", target, teacher)
    backbone = {name: tensor.half() for name, tensor in stored.items() if name[:5] not in ("embed", "lm_he")}
    copies = {
        "embed_tokens.weight": model.model.embed_tokens.weight.half(),
        "lm_head.weight": model.lm_head.weight.half(),
    }
    source = save(tmp_path / "source", config_json, backbone | copies)
    written = convert(source, tmp_path / "out", TargetSection(model=str(tmp_path / "target")))
    assert written == replace(config, own_head=False, own_embedding=False)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), backbone, rtol=0, atol=0)
