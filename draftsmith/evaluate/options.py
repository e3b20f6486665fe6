"""How `eval` and `bench` answer prompts."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from draftsmith.recipe.schema import Section


class AnswerOptions(Section):
    max_new_tokens: Annotated[int, Field(ge=2)] = 256
    """Longest answer. Its first token comes from the prefill, with no draft."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_k: PositiveInt | None = None
    """Sample from this many tokens at most."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the smallest set of tokens with this much probability."""
