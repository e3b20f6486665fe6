"""Short lists of the class names that engines know targets by."""


def architectures(causal: str = "", multimodal: str = "", other: str = "") -> frozenset[str]:
    """Class names, separated by spaces. The first two kinds are given without their usual ending."""
    return frozenset(
        [f"{name}ForCausalLM" for name in causal.split()]
        + [f"{name}ForConditionalGeneration" for name in multimodal.split()]
        + other.split()
    )
