"""transformers has its own DFlash, and its own loop around it. With our weights, both do as `eval` does."""

import json

import torch
import transformers
from safetensors.torch import load_file

from draftsmith.data.template import load_template
from draftsmith.evaluate.evaluation import EvalOptions, run_trials
from draftsmith.evaluate.loading import load_models
from draftsmith.evaluate.prompts import read_prompts
from draftsmith.formats import read_draft
from draftsmith.run.pipeline import train
from draftsmith.target.info import read_target
from tests.runs import recipe_with

LENGTH = 24


def as_assistant(folder):
    """An export under transformers' names. No code of ours reads it."""
    keys = json.loads((folder / "config.json").read_text())
    keys |= keys.pop("dflash_config") | {"pad_token_id": None, "sliding_window": 4096}
    del keys["model_type"], keys["architectures"]
    assistant = transformers.MuseGlimmerAssistantModel(transformers.MuseGlimmerAssistantConfig(**keys))
    names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    tensors = load_file(folder / "model.safetensors")
    assistant.load_state_dict({names.get(name, name): tensor for name, tensor in tensors.items()})
    return assistant.eval()


def test_transformers_decodes_with_a_dflash_export_in_the_same_rounds(recipe_file):
    draft = ["draft.algorithm=dflash", "draft.layers=2", "draft.aux_layers=[1,4]"]
    data = ["data.regenerate=true", "data.max_rows=8", f"regenerate.max_new_tokens={LENGTH}"]
    steps = ["train.max_steps=50", "train.lr=0.01", "train.anchors=24", "train.log_every=40"]
    recipe = recipe_with(recipe_file, *draft, *data, *steps, "target.dtype=float32")
    folder = train(recipe)
    target, draft = load_models(recipe.target, read_draft(folder, read_target(recipe.target)))
    chats = read_prompts([str(recipe_file.with_name("run") / "regenerated.jsonl")], 4)
    options = EvalOptions(max_new_tokens=LENGTH, baseline=False)
    trials = list(run_trials(target, draft, load_template(recipe.target, None, {}), chats, options))

    model, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(recipe.target.model),
        as_assistant(folder),
    )
    anchors = []

    def note_anchor(module, args, kwargs):
        anchors.append(int(kwargs["position_ids"][0, -assistant.config.block_size]))

    assistant.register_forward_pre_hook(note_anchor, with_kwargs=True)
    for trial in trials:
        anchors.clear()
        prompt, ours = torch.tensor([trial.prompt]), trial.speculative
        # Past the answer's end, since transformers drafts nothing for the last token.
        tokens = model.generate(
            prompt, assistant_model=assistant, speculation_type="dflash", max_new_tokens=LENGTH + 8
        )
        assert tokens[0, prompt.shape[1] :][:LENGTH].tolist() == ours.tokens
        assert (torch.tensor(anchors).diff() - 1)[: len(ours.accepted)].tolist() == ours.accepted
    # Rounds of several lengths, so that neither a perfect draft nor a useless one hides a fault.
    assert len({count for trial in trials for count in trial.speculative.accepted}) > 2
