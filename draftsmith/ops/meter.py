"""A running count of the floating-point operations in the drafts' matrix products and attention."""

_operations = 0


def count(operations: int) -> None:
    global _operations
    _operations += operations


def read() -> int:
    """The count since the last reading."""
    global _operations
    counted, _operations = _operations, 0
    return counted
