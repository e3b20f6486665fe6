"""Which tensors of a checkpoint become which of the model's, by transformers' own rules for loading."""

from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class StoredNames:
    def __init__(self, model: Any) -> None:
        self.model, self.own = model, model.state_dict()
        rules = get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def in_model(self, stored: str, converted: bool = True) -> str:
        """Unless `converted`, a tensor that is merged, split or reshaped keeps its own last part."""
        return self._rename(stored, self.converters if converted else [])[0]

    def convert(self, stored: str, tensor: Tensor) -> Tensor:
        """For a tensor that becomes one of the model's by itself."""
        name, pattern = self._rename(stored, self.converters)
        if pattern is None:
            return tensor
        converter = deepcopy(next(rule for rule in self.converters if pattern in rule.source_patterns))
        converter.add_tensor(name, stored, pattern, lambda: tensor)
        return converter.convert(name, model=self.model, config=self.model.config)[name]

    def _rename(self, stored: str, converters: list[Any]) -> tuple[str, str | None]:
        name, pattern = rename_source_key(
            stored, self.renamings, converters, self.model.base_model_prefix, self.own
        )
        return (stored, None) if name not in self.own and stored in self.own else (name, pattern)
