"""The planned peak against torch's own record of a real run. `benchmarks.memory` has every pairing."""

import pytest

from benchmarks.memory import compare


@pytest.mark.parametrize(
    ("algorithm", "shape"),
    [
        ("eagle3", "long"),
        ("dflash", "adamw"),
        ("dflash2", "narrow"),
        ("dspark", "experts"),
    ],
)
def test_the_estimate_is_within_a_tenth(tmp_path, algorithm, shape):
    estimated, measured = compare(tmp_path, algorithm, shape)
    assert estimated == pytest.approx(measured, rel=0.1)
