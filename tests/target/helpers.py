import functools
import tempfile

import torch
from transformers import AutoModelForCausalLM

from draftsmith.recipe.schema import TargetSection
from draftsmith.target.model import load_target
from tests.families import save_family


@functools.cache
def load_family(name):
    """Our target, and the same weights in untouched transformers with its plainest attention."""
    with tempfile.TemporaryDirectory() as folder:
        save_family(name, folder)
        reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        return load_target(TargetSection(model=folder), "cpu"), reference.requires_grad_(False)


def random_prompt(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed + length)).tolist()


def reference_answer(model, prompt, max_new_tokens, stop_ids=()):
    tokens = torch.tensor([prompt])
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=[*stop_ids, 9999],
        pad_token_id=0,
    )
    return output[0, len(prompt) :].tolist()
