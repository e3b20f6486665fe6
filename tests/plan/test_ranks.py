"""Each rank's planned bytes are exactly those of real processes."""

import json
from pathlib import Path

import pytest
import torch
from transformers.distributed import DistributedConfig

from draftsmith.plan.machine import Machine
from draftsmith.plan.memory import Setting
from draftsmith.plan.target import EmptyTarget
from draftsmith.plan.workload import Workload
from draftsmith.recipe.schema import EngineSection, TargetSection
from draftsmith.target.info import read_target
from draftsmith.train.job import describe_shapes
from tests import tiny
from tests.distributed import launch
from tests.families import EXPERTS, save_family
from tests.plan import held
from tests.runs import recipe_with, write_recipe

# A width of 70 and a head of 101 rows leave uneven shards, and DSpark's one-row head leaves empty ones.
UNEVEN = ["draft.intermediate_size=70", "draft.vocab_size=101", "train.precision=bf16"]
DSPARK = ["draft.algorithm=dspark", "draft.layers=2", "train.optimizer=muon"]
RUNS = {
    2: {
        "data": UNEVEN,
        "ring": [*DSPARK, "parallel.ring=2"],
        "replicated": ["parallel.ulysses=2", "parallel.shards=1"],
    },
    4: {
        "ring and ulysses": [*UNEVEN, "parallel.ring=2", "parallel.ulysses=2"],
        "data and ulysses": [*DSPARK, "parallel.ulysses=2"],
        "two replicas": ["draft.algorithm=dflash2", "draft.layers=1", "parallel.ring=2", "parallel.shards=2"],
    },
}
# name: (target, tensor, pipeline, experts)
ENGINES = {
    2: {
        "experts only": ("planless", 2, 1, True),
        "tensor only": ("tied", 2, 1, False),
        "tensor and experts": ("latent", 2, 1, True),
        "pipeline": ("tied", 1, 2, False),
    },
    4: {
        "experts only": ("planless", 4, 1, True),
        "tensor only": ("latent", 4, 1, False),
        "more ranks than key heads": ("tied", 4, 1, True),
        "uneven pipeline": ("latent", 1, 4, False),
        "tensor and pipeline": ("tied", 2, 2, False),
    },
}
if not hasattr(DistributedConfig, "ep_size"):  # an older transformers splits a target in only two ways
    ENGINES = {2: {name: ENGINES[2][name] for name in ("tensor only", "pipeline")}, 4: {}}
STATE = ("weights", "gradients", "masters", "moments")

pytestmark = pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none")


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder, shape = (
        tmp_path_factory.mktemp("targets"),
        {"model_type": "qwen3_moe", "num_experts": 4, **EXPERTS},
    )
    tiny.save_target(folder / "tied", tie_word_embeddings=True, mlp_only_layers=[1], **shape)
    config = tiny.save_target(folder / "planless", **shape) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_tp_plan": None}))
    save_family("deepseek_v3", folder / "latent")
    return folder


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny_target, targets):
    """The recipe, and what every rank of two and of four held."""
    folder, results = tmp_path_factory.mktemp("ranks"), {}
    recipe_file = write_recipe(folder, tiny_target)
    for size in RUNS:
        runs = {
            name: [*overrides, "train.max_steps=1", f"output_dir={folder}/{name}", f"data.cache_dir={folder}"]
            for name, overrides in RUNS[size].items()
        }
        engines = {
            name: (str(targets / target), engine_keys(*keys))
            for name, (target, *keys) in ENGINES[size].items()
        }
        arguments = (recipe_file, json.dumps(runs), json.dumps(engines), folder)
        launch.run(size, Path(held.__file__), *arguments, log=folder / "log")
        results[size] = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return recipe_file, results


def engine_keys(tensor, pipeline, experts):
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "expert_parallel": experts}


def planned(recipe, size, rank):
    setting = Setting.of(describe_shapes(recipe), Machine.here(), size, Workload.assumed(32, samples=1))
    estimate = setting.estimate(rank)
    return {key: getattr(estimate, key) for key in STATE}


@pytest.mark.parametrize("overrides", [UNEVEN, DSPARK], ids=["eagle3", "dspark"])
def test_one_process(recipe_file, overrides):
    recipe = recipe_with(recipe_file, *overrides, "train.max_steps=1")
    assert planned(recipe, 1, 0) == held.held_by_trainer(recipe)


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in RUNS for name in RUNS[size]])
def test_trainers(real, size, name):
    recipe_file, results = real
    recipe = recipe_with(recipe_file, *RUNS[size][name])
    assert [planned(recipe, size, rank) for rank in range(size)] == [rank[name] for rank in results[size]]


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in ENGINES for name in ENGINES[size]])
def test_targets(real, targets, size, name):
    kind, *keys = ENGINES[size][name]
    section, engine = TargetSection(model=str(targets / kind)), EngineSection(**engine_keys(*keys))
    target, ranks = (
        EmptyTarget(section, read_target(section), is_gpu=False),
        [rank[name] for rank in real[1][size]],
    )
    counts = [target.on_rank(engine, rank) for rank in range(size)]
    assert [{"total": count.total, "experts": count.experts} for count in counts] == ranks
    assert target.on_fullest_rank(engine).total == max(rank["total"] for rank in ranks) < target.whole.total
    if name == "experts only":
        assert (counts[0].dense, counts[0].experts * size) == (target.whole.dense, target.whole.experts)
