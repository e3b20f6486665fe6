"""The tokens of a request to the completions API, whose prompt has been through no chat template here."""

from draftsmith.data.rows import Completion
from draftsmith.data.template import ChatTemplate, Sample
from draftsmith.data.unusable import UnusableRow


def completion_sample(row: Completion, template: ChatTemplate) -> Sample:
    tokenizer = template.tokenizer

    is_exact = bool(row.ids) and template.spells(row.ids, row.text)
    if isinstance(row.prompt, list):
        if row.ids and not is_exact:
            raise UnusableRow("the prompt is token ids of another tokenizer")
        prompt, text = row.prompt, "\n"
    elif row.prompt_ids and template.spells(row.prompt_ids, row.prompt):
        prompt, text = row.prompt_ids, row.prompt
    else:
        prompt, text = (
            tokenizer.encode(row.prompt, add_special_tokens=row.adds_start, verbose=False),
            row.prompt,
        )
    answer = row.ids if is_exact else template.encode_answer(text, row.text)
    # A target may have several end tokens. A prompt in its chat format shows which one ends a turn.
    end = next(
        (token for token in reversed(prompt[1:]) if token in template.stop_ids), tokenizer.eos_token_id
    )
    if row.has_end and not is_exact and end is not None:
        answer = [*answer, end]
    return Sample(prompt + answer, [False] * len(prompt) + [True] * len(answer))
