import subprocess
import sys

import pytest

from draftsmith.errors import UserError
from draftsmith.recipe.yaml_file import OTHER_NAMES, load_recipe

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
        (WHOLE, "train.learning_rate=1", r"Did you mean train\.lr\?"),
        (WHOLE, "train.batch_size=8", r"Did you mean train\.tokens_per_step\? The batch size, in tokens"),
        (WHOLE, "gradient_accumulation_steps=8", r"Did you mean train\.tokens_per_step\?"),
        (WHOLE, "train.micro_batch_size=8", r"Did you mean train\.pack_tokens\?"),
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


def test_every_name_from_another_trainer_leads_to_a_key_of_ours(tmp_path):
    for ours, names in OTHER_NAMES.items():
        for name in names.split():
            with pytest.raises(UserError, match=rf"Did you mean {ours}\? \S"):
                load(tmp_path, WHOLE, f"train.{name}=1")


def test_keys_with_no_value_are_unset_and_aliases_work(tmp_path):
    text = WHOLE + "train:\n  epochs:\n  trackers: null\n  log_every: &often 5\n  save_every: *often\n"
    assert load(tmp_path, text) == load(tmp_path, WHOLE, "train.log_every=5", "train.save_every=5")


def multiplied(form):
    levels = (f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 9)) for n in range(9))
    return "{a0: &a0 {x: 1}, " + ", ".join(levels) + "}"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" + "1," * 200_000 + "]", "over 256 KiB, too large"),
        ("[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("[\n" * 5000, "nested more than 32 deep"),
        ("&a [*a]", "nested more than 32 deep"),
        (multiplied("[{}]"), "aliases written out"),
        (multiplied("{{<<: [{}]}}"), "aliases written out"),
        ("[2027-13-45]", "not valid YAML: month"),
    ],
    ids=["large", "deep", "very deep", "circular", "aliases", "merges", "date"],
)
def test_yaml_past_the_limits_is_refused_in_files_and_overrides(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, f"{WHOLE}train: {value}")
    with pytest.raises(UserError, match=message):
        load(tmp_path, WHOLE, f"data.template_options.x={value}")


def test_an_empty_path_is_refused_and_an_unknown_user_is_a_name(tmp_path):
    with pytest.raises(UserError, match=r"output_dir: .*cannot be empty"):
        load(tmp_path, WHOLE, "output_dir=")
    assert str(load(tmp_path, WHOLE, "output_dir=~nobody1/x").output_dir) == "~nobody1/x"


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
