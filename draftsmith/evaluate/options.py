"""How `eval` and `bench` answer prompts. cli/measuring.py describes each option."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from draftsmith.recipe.schema import Section


class AnswerOptions(Section):
    max_new_tokens: Annotated[int, Field(ge=2)] = 256  # the first token comes from the prefill, with no draft
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
