import pytest

from tests.features.helpers import Engine, Master, losses_of, require_mooncake
from tests.runs import recipe_with, write_recipe


@pytest.fixture(scope="session")
def shared_recipe_file(tmp_path_factory, tiny_target):
    return write_recipe(tmp_path_factory.mktemp("shared"), tiny_target)


@pytest.fixture(scope="session")
def local_losses(shared_recipe_file):
    return losses_of(shared_recipe_file, "local")


@pytest.fixture(scope="session")
def master(tmp_path_factory):
    require_mooncake()
    with Master(tmp_path_factory.mktemp("master")) as running:
        yield running


@pytest.fixture(scope="session")
def engine(shared_recipe_file, master):
    with Engine(recipe_with(shared_recipe_file), master) as running:
        yield running
