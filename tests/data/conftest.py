import pytest

from draftsmith.recipe.schema import Recipe
from tests.data.chats import write_lines


@pytest.fixture
def recipe_for(tiny_target, tmp_path):
    def make(rows=None, template=None, model=tiny_target, **data):
        if rows is not None:
            write_lines(tmp_path / "chats.jsonl", rows)
        if template:
            data["chat_template"] = tmp_path / "chat.jinja"
            data["chat_template"].write_text(template)
        data = {"train": str(tmp_path / "chats.jsonl")} | data
        return Recipe(target={"model": str(model)}, data=data, output_dir=tmp_path / "run")

    return make
