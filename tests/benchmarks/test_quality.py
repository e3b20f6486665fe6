import json

import pytest
import torch

from benchmarks.quality import decode_along
from draftsmith import load_draft
from draftsmith.run.pipeline import train
from tests.runs import recipe_with


@pytest.mark.parametrize("algorithm", ["eagle3", "dflash"])
@torch.no_grad()
def test_drafting_along_a_recorded_answer_gives_the_rounds_of_real_decoding(
    algorithm, recipe_file, tiny_target
):
    options = [
        f"draft.algorithm={algorithm}",
        "draft.layers=1",
        "train.max_steps=50",
        "loss.terms={ce: 1}",
        "train.precision=fp32",
    ]
    options += [
        "data.regenerate=true",
        "regenerate.max_new_tokens=16",
        "data.max_rows=8",
        "data.validation_fraction=0",
    ]
    with torch.enable_grad():
        decoder = load_draft(train(recipe_with(recipe_file, *options)), tiny_target, dtype="float32")
    chat = json.loads((recipe_file.parent / "run/regenerated.jsonl").read_text().splitlines()[0])["messages"][
        :1
    ]
    prompt, answer = decoder.template.prompt(chat, None), decoder.decode(chat, max_new_tokens=16)
    tokens = torch.tensor(prompt + answer.tokens, device=decoder.target.device)
    aux = decoder.target.run(tokens[None], decoder.draft.config.aux_layers)[0][0]
    sizes = list(decode_along(decoder.draft, len(prompt), tokens, aux))
    assert [size - 1 for size in sizes[:-1]] == answer.accepted[:-1] and max(sizes) > 1, sizes
