import pytest

from draftsmith.recipe.schema import TargetSection
from draftsmith.target.info import read_target
from tests.formats.drafts import make_teacher


@pytest.fixture(scope="session")
def target(tiny_target):
    return read_target(TargetSection(model=tiny_target, dtype="float32"))


@pytest.fixture(scope="session")
def teacher(target):
    return make_teacher(target)
