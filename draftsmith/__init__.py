"""Train speculative-decoding draft models that vLLM and SGLang serve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draftsmith.api import Answer, Decoder, estimate, load_draft, train_draft
    from draftsmith.errors import UserError
    from draftsmith.examples import copy_examples
    from draftsmith.recipe.schema import Recipe
    from draftsmith.recipe.yaml_file import load_recipe

__all__ = [
    "Answer",
    "Decoder",
    "Recipe",
    "UserError",
    "copy_examples",
    "estimate",
    "load_draft",
    "load_recipe",
    "train_draft",
]
_MODULES = {
    "Recipe": "recipe.schema",
    "load_recipe": "recipe.yaml_file",
    "UserError": "errors",
    "copy_examples": "examples",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, since the command line and the engines' plugins load this package too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
