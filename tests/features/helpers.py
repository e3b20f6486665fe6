"""Real masters and engines for tests. Python processes are forked from one that has done the imports."""

import os
import time
import traceback
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from draftsmith.data.corpus import prepare
from draftsmith.engines.processes import Service, free_port, stop
from draftsmith.engines.replica import is_ready
from draftsmith.engines.transformers import server
from draftsmith.errors import UserError
from draftsmith.features.backends import open_source
from draftsmith.features.mooncake.services import engine_settings, master_command
from draftsmith.features.source import StatesRequest
from draftsmith.run.pipeline import train
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.target.info import CaptureSpec
from draftsmith.train.job import describe
from draftsmith.transport.links import link_to
from draftsmith.transport.store import import_mooncake, route_to
from tests.distributed.launch import FORKS, is_gone
from tests.runs import metrics_of, recipe_with

CPU = torch.device("cpu")


def require_mooncake():
    try:
        import_mooncake()
    except UserError as error:
        (pytest.fail if os.environ.get("DRAFTSMITH_TEST_NO_SKIPS") else pytest.skip)(str(error))


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


class Child:
    """A function running in another process. As a context, it is killed on the way out."""

    def __init__(self, function, *arguments, context=FORKS):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_answer, args=(theirs, function, arguments))
        self.process.start()

    def outcome(self, seconds=300):
        """What the function returned, or the UserError that it raised, once the process has ended."""
        wait_for(lambda: self.pipe.poll() or not self.process.is_alive(), seconds)
        assert self.pipe.poll(), f"the process ended with {self.process.exitcode}"
        value = self.pipe.recv()
        self.process.join(seconds)
        assert self.process.exitcode == 0
        if isinstance(value, RuntimeError):
            raise AssertionError(str(value))
        return value

    def result(self):
        if isinstance(value := self.outcome(), UserError):
            raise value
        return value

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _answer(pipe, function, arguments):
    try:
        pipe.send(function(*arguments))
    except UserError as error:
        pipe.send(error)
    except BaseException:
        pipe.send(RuntimeError(traceback.format_exc()))


def children_of(pid):
    """All generations."""
    return psutil.Process(pid).children(recursive=True)


def have_ended(processes):
    return all(map(is_gone, processes))


class Master:
    def __init__(self, folder, host="127.0.0.1"):
        port, self.metrics_port = free_port(host), free_port()
        self.address = f"{host}:{port}"
        self.service = Service(
            "master", master_command(host, port, self.metrics_port), folder / "master.log", {}
        )
        wait_for(self._is_up)

    def _is_up(self):
        """Its two ports open one after the other."""
        assert not self.service.has_ended, self.service.report()
        try:
            return self.metric("master_key_count") == 0 and route_to(self.address)
        except (httpx.HTTPError, StopIteration, UserError):
            return False

    def metric(self, name):
        lines = httpx.get(
            f"http://127.0.0.1:{self.metrics_port}/metrics", trust_env=False, verify=False, timeout=60
        ).text.splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def kill(self):
        [process] = children_of(self.service.process.pid)
        process.kill()
        wait_for(lambda: is_gone(process))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop([self.service])


def spec_of(recipe):
    job = describe(recipe)
    return CaptureSpec(job.target, job.config.aux_layers)


def _serve(recipe, master, port, first):
    first()
    recipe.engine.backend = "transformers"
    spec, link = spec_of(recipe), link_to(master, recipe.engine)
    fingerprint = load_embedding_and_head(recipe.target, "cpu").fingerprint
    settings = engine_settings(recipe, spec, link, fingerprint, recipe.data.max_length)
    server.serve(recipe.target, recipe.engine, spec, settings, "127.0.0.1", port)


class Engine(Child):
    """The transformers engine, on one rank. Its process calls `first` before anything else."""

    def __init__(self, recipe, master, first=int):
        port = free_port()
        super().__init__(_serve, recipe, master.address, port, first)
        self.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: is_ready(self.url) or self.pipe.poll())
        assert not self.pipe.poll(), self.outcome()


def using(master, *engines):
    urls = ", ".join(f"'{engine.url}'" for engine in engines)
    return ["engine.backend=transformers", f"engine.master={master.address}", f"engine.urls=[{urls}]"]


def losses_of(recipe_file, name, *overrides):
    """Of 20 steps in float32, and of the validations before and after."""
    run = recipe_file.with_name(name)
    train(
        recipe_with(
            recipe_file, f"output_dir={run}", "train.max_steps=20", "train.precision=fp32", *overrides
        )
    )
    lines = metrics_of(run)
    return [line["loss"] for line in lines] + [lines[-1].get("validation", {}).get("loss")]


@contextmanager
def as_rank(rank, size, rendezvous):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)
    yield
    dist.destroy_process_group()


def reference_states(recipe, pack, aux_layers):
    """[rows, aux layers and then the final state, width], from plain transformers, a document at a time."""
    model = AutoModelForCausalLM.from_pretrained(
        recipe.target.model, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        outputs = [
            model(torch.tensor(tokens)[None], output_hidden_states=True) for tokens in pack.documents()
        ]
    states = torch.cat([torch.stack([o.hidden_states[b][0] for b in (*aux_layers, -1)], 1) for o in outputs])
    return states[pack.places_of(np.arange(len(pack.tokens)))]


def scattered(pack, readers=1):
    """Runs of rows that start and end anywhere, as the last rank of a sequence group asks for them."""
    generator = np.random.default_rng(0)
    aux, final = (np.flatnonzero(np.cumsum(generator.random(len(pack.tokens)) < 0.2) % 2) for _ in range(2))
    return StatesRequest(pack, aux, final, "scattered", reader=readers - 1, readers=readers)


def assert_features(features, request, states, **tolerance):
    tolerance = tolerance or {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(features.aux.cpu(), states[request.aux_rows, :-1].flatten(1), **tolerance)
    torch.testing.assert_close(features.final.cpu(), states[request.final_rows, -1], **tolerance)


def opened(recipe):
    """`open_source` for this recipe, and its corpus."""
    corpus = prepare(recipe)
    return open_source(recipe, spec_of(recipe), corpus, CPU, True), corpus
