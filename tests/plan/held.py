"""As a script under torchrun: what each rank holds after a real run, and of a really loaded target."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from draftsmith.distributed.world import join_world
from draftsmith.engines.transformers import stage
from draftsmith.recipe.schema import EngineSection, ParallelSection, TargetSection
from draftsmith.recipe.yaml_file import load_recipe
from draftsmith.run import pipeline
from draftsmith.target.info import read_target


def stored(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def local(weights):
    """On a processor a shard may be a view of the mapped checkpoint, so its storage says nothing."""
    return sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)


def held_by_trainer(recipe):
    with patch.object(pipeline, "Loop", wraps=pipeline.Loop) as loop:
        pipeline.train(recipe)
    trainer = loop.call_args.args[0]
    trained, optimizer = [w for w in trainer.draft.parameters() if w.requires_grad], trainer.optimizer
    moments = [tensor for state in optimizer.adam.state.values() for tensor in state.values()]
    return {
        "weights": stored(trained),
        "gradients": stored(weight.grad for weight in trained),
        "masters": stored(optimizer.masters.values()),
        "moments": stored([*moments, *optimizer.momenta.values()]),
    }


def held_by_engine(folder, keys):
    target = TargetSection(model=folder)
    weights = dict(stage._load(target, EngineSection(**keys), read_target(target)).named_parameters())
    routed = [weight for name, weight in weights.items() if name.split(".")[-2] == "experts"]
    return {"total": local(weights.values()), "experts": local(routed)}


if __name__ == "__main__":
    recipe_file, runs, engines, out = sys.argv[1], *map(json.loads, sys.argv[2:4]), Path(sys.argv[4])
    with join_world(ParallelSection()):
        held = {
            name: held_by_trainer(load_recipe(recipe_file, overrides)) for name, overrides in runs.items()
        }
        held |= {name: held_by_engine(*engine) for name, engine in engines.items()}
        (out / f"{dist.get_rank()}.json").write_text(json.dumps(held))
