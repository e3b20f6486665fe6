import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from draftsmith.errors import UserError
from draftsmith.models.initialise import frequent_tokens, start_draft
from draftsmith.report.identity import identify_draft
from draftsmith.run.pipeline import train
from tests.models import cases
from tests.runs import metrics_of, recipe_with


def weights_of(draft):
    return load_file(draft / "model.safetensors")


def test_the_most_frequent_tokens_are_kept_and_low_ids_fill_the_rest():
    counts = np.zeros(12)
    counts[[9, 5]] = [3, 1]
    assert frequent_tokens(counts, 3).tolist() == [0, 5, 9]
    assert frequent_tokens(counts, 1).tolist() == [9]


def test_a_loaded_vocabulary_is_kept_and_a_new_one_moves_the_rows_of_the_head():
    loaded = cases.make_draft("dspark-rnn")
    counts = np.arange(cases.VOCAB)
    same = start_draft(loaded.config, loaded.teacher, lambda: counts, loaded, seed=1)
    torch.testing.assert_close(same.state_dict(), loaded.state_dict(), rtol=0, atol=0)

    moved = start_draft(
        cases.make_config("dspark-rnn", draft_vocab_size=30), loaded.teacher, lambda: counts, loaded, 1
    )
    assert moved.kept_ids.tolist() == list(range(18, 48))
    old_ids = loaded.kept_ids.tolist()
    for row, token in enumerate(range(18, 48)):
        head, bias = moved.lm_head.weight[row], moved.markov_head.markov_w2.weight[row]
        if token in old_ids:
            assert torch.equal(head, loaded.lm_head.weight[old_ids.index(token)])
            assert torch.equal(bias, loaded.markov_head.markov_w2.weight[old_ids.index(token)])
        else:
            assert torch.equal(head, loaded.teacher.head[token]) and not bias.any()


@pytest.mark.parametrize("algorithm", ["dspark", "dflash2"])
@torch.no_grad()
def test_dflash_starts_its_successors_with_identical_logits_and_drafts(algorithm):
    loaded = cases.make_draft("dflash")
    config = cases.make_config("dflash", algorithm=algorithm)
    started = start_draft(config, loaded.teacher, None, loaded, seed=0)
    pack, features = cases.make_pack(config)
    logits = [
        draft.logits(*cases.training_states(draft, pack, features, [3, 9])) for draft in (loaded, started)
    ]
    assert torch.equal(*logits)
    tokens = torch.from_numpy(pack.tokens)
    drafts = [
        d.propose(d.extend(None, features.aux[:5], tokens[1:6]), tokens[5], torch.argmax)
        for d in (loaded, started)
    ]
    assert torch.equal(*drafts)


@pytest.mark.parametrize(
    "options", [["draft.vocab_size=40"], ["draft.algorithm=dspark", "draft.sliding_window=9"]]
)
def test_import_then_export_is_an_identity_and_is_evaluated_first(options, recipe_file, tmp_path):
    source = train(recipe_with(recipe_file, *options, "train.max_steps=3"))
    for name, change in {"zero": "train.max_steps=0", "still": "train.lr=0"}.items():
        overrides = [
            f"draft.init_from={source}",
            f"output_dir={tmp_path / name}",
            "train.max_steps=1",
            change,
        ]
        copy = train(recipe_with(recipe_file, *overrides))
        torch.testing.assert_close(weights_of(copy), weights_of(source), rtol=0, atol=0)
        assert identify_draft(copy) == identify_draft(source)
        assert "| Started from | A local draft |" in (copy / "README.md").read_text()
        first, last = metrics_of(copy.parent)[0], metrics_of(source.parent)[-1]
        assert first["step"] == 0 and first["loss"] == pytest.approx(last["validation"]["loss"], rel=1e-2)


def test_a_frozen_head_stays_the_targets(recipe_file, tiny_target):
    draft = weights_of(train(recipe_with(recipe_file, "draft.vocab_size=40", "draft.train_head=false")))
    head = load_file(f"{tiny_target}/model.safetensors")["lm_head.weight"]
    assert torch.equal(draft["lm_head.weight"], head[draft["d2t"] + torch.arange(40)].bfloat16())


def test_a_recipe_that_contradicts_the_loaded_weights_is_refused(recipe_file, tmp_path):
    source = train(recipe_with(recipe_file, "draft.algorithm=dspark", "draft.layers=2", "train.max_steps=0"))
    refusals = {
        "draft.aux_layers=[1,2,3]": "aux_layers",
        "draft.layers=3": "layers.2",
        "draft.algorithm=eagle3": "cannot start eagle3",
        "draft.algorithm=dflash": "cannot start dflash",
        "draft.intermediate_size=48": "mlp.down_proj",
        "draft.kv_heads=1": "draft.kv_heads",
    }
    for change, cause in refusals.items():
        with pytest.raises(UserError, match=cause):
            train(
                recipe_with(recipe_file, f"draft.init_from={source}", f"output_dir={tmp_path / 'b'}", change)
            )
    assert not (tmp_path / "b").exists()
