import subprocess
import sys

import pytest

from draftsmith.errors import UserError
from draftsmith.recipe import load_recipe

WHOLE = "target: {model: a/b}\ndraft: {algorithm: dflash}\ndata: {train: chats.jsonl}\noutput_dir: runs/x\n"


def load(tmp_path, text=WHOLE, *overrides, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "r.yaml", overrides)


def test_values_get_their_types_from_the_schema(tmp_path):
    overrides = ("draft.aux_layers=[2, 9]", "output_dir=007", "data.template_options.enable_thinking=false")
    recipe = load(
        tmp_path,
        WHOLE + "train:\n  lr: 1e-4\nloss:\n",
        *overrides,
        "train.max_steps=5",
        "draft.algorithm=null",
    )
    assert (recipe.train.lr, recipe.train.max_steps, recipe.draft.aux_layers) == (1e-4, 5, [2, 9])
    assert (recipe.output_dir.name, recipe.data.train, recipe.draft.algorithm) == (
        "007",
        ["chats.jsonl"],
        None,
    )
    assert recipe.data.template_options == {"enable_thinking": False}


def test_the_target_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load(tmp_path, WHOLE.replace("a/b", "~/b")).target.model == str(tmp_path / "b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert load(tmp_path, WHOLE.replace("\n", "\r\n"), encoding=encoding) == load(tmp_path)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (WHOLE, "train.max_step=3", r"train\.max_step is not a known key\. Did you mean train\.max_steps\?"),
        (WHOLE, "lr=1", r"Did you mean train\.lr\?"),
        (WHOLE, "draft.algorithm=Eagle-3", r"draft\.algorithm: .* Did you mean eagle3\?"),
        (WHOLE, "loss.terms={kld: 1}", r"loss\.terms\.kld: .* Did you mean kl\?"),
        (WHOLE, "train.lr=-1", r"train\.lr: .*greater than or equal to 0"),
        (WHOLE, f"train.seed={2**64}", r"train\.seed: .*less than"),
        (WHOLE, "train.lr=nan", r"train\.lr: .*finite"),
        (WHOLE, "target=a/b", r"target is a section with keys such as target\.model"),
        (WHOLE, "train.lr", "key=value"),
        (WHOLE + "data: {max_length: 9}", "train.seed=1", r"'data' appears twice(.|\n)*line 5"),
        (WHOLE.replace("output_dir: runs/x", ""), "train.seed=1", "output_dir is required"),
        ("target:\n\tmodel: x", "train.seed=1", "line 2"),
        ("", "train.seed=1", "is not a recipe"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, text, override, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text, override)


def test_a_wrong_recipe_fails_with_no_traceback_and_before_torch_loads(tmp_path):
    (tmp_path / "r.yaml").write_text(WHOLE)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "draftsmith.train",
        tmp_path / "r.yaml",
        "trian.lr=1",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Did you mean train?" in result.stderr
    assert "Traceback" not in result.stderr and " torch\n" not in result.stderr
