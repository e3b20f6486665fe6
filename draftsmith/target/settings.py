"""Values of a target's config, which may be absent, null or different in each layer."""

from typing import Any


def layer_configs(config: Any) -> list[Any]:
    """One config for each layer if they differ, where transformers refuses to give one value for all."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def setting(config: Any, key: str, default: Any = None) -> Any:
    """The value in the first layer that has one."""
    values = (getattr(each, key, None) for each in layer_configs(config))
    return next((value for value in values if value is not None), default)
