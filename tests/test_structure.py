"""The tree keeps the shape that docs/architecture.md gives it."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import draftsmith
from draftsmith.recipe.algorithms import ALGORITHMS

ROOT = Path(draftsmith.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path.name != "__main__.py" and path != ROOT / "__init__.py"  # the ways in
}


def documented_rows():
    """Each top-level name's row in the page's table, counted from the top."""
    table = (ROOT.parent / "docs/architecture.md").read_text().partition("| In `draftsmith/` |")[2]
    rows = table.partition("\n\n")[0].splitlines()[2:]
    return {
        name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)", row.split("|")[1])
    }


def imports_of(module):
    """Wherever in the file they stand."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    ours = [name.removeprefix("draftsmith.") for name in names if name.startswith("draftsmith.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours}


def top(module):
    return module.partition(".")[0]


def test_each_package_imports_only_from_rows_below_it():
    rows = documented_rows()
    assert rows.keys() == set(map(top, MODULES))
    upward = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in imports_of(module)
        if top(imported) != top(module) and rows[top(imported)] <= rows[top(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def code_of(path):
    """Its names, and those of its strings that are one word: no comments, docstrings or messages."""
    words = []
    for node in ast.walk(ast.parse(path.read_text())):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str) and " " not in value:
                words.append(value)
    return " ".join(words).lower()


def modules_naming(pattern):
    return {module for module, path in MODULES.items() if re.search(pattern, code_of(path))}


def test_only_an_algorithms_own_folder_and_its_table_name_it():
    naming = modules_naming(
        r"eagle3|\beagle_(?!aux)|dflash|dspark|nextn|\bmtp_"
    )  # eagle_aux... is a setting of vLLM
    outside = {module for module in naming if module.split(".")[1:2] not in ([name] for name in ALGORITHMS)}
    # SGLang has a capture hook for each kind of draft, and its adapter says which targets have which.
    assert {module for module in outside if not module.startswith("engines.sglang")} == {"recipe.algorithms"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_an_engines_own_folder_its_table_and_the_schema_name_it(engine):
    outside = {module for module in modules_naming(engine) if not module.startswith(f"engines.{engine}")}
    serve_options = {f"models.{name}.config" for name in ALGORITHMS}
    assert outside - serve_options == {"engines.registry", "recipe.schema"}


def loaded_by(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_an_engines_plugin_needs_no_package_but_torch_numpy_and_mooncake():
    loaded = loaded_by(
        "import draftsmith.engines.vllm, draftsmith.engines.sglang, draftsmith.transport.writer"
    )
    assert not {"transformers", "pydantic", "httpx", "yaml", "rich"} & set(loaded)
    for engine in ("vllm", "sglang"):
        imported = imports_of(f"engines.{engine}.plugin")
        assert all(name.startswith(("transport", f"engines.{engine}")) for name in imported)


def test_importing_changes_nothing_in_torch():
    state = "torch.backends.cuda.cudnn_sdp_enabled(), torch._dynamo.config.recompile_limit"
    imports = "import draftsmith.api, draftsmith.bench.benchmark"
    assert "draftsmith.api" in loaded_by(
        f"import torch, torch._dynamo; before = {state}; {imports}; assert before == ({state})"
    )
