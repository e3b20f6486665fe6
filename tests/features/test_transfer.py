"""Every byte lands at its layer and row: for each store, way of writing and parallel layout.

A layout's ranks run a real sharded target, and write what they produce into every store.
"""

import functools
import json
import mmap
import multiprocessing
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith.data.corpus import prepare
from draftsmith.distributed.rank_store import RankStore
from draftsmith.engines.transformers.stage import Stage
from draftsmith.errors import UserError
from draftsmith.features.cache import shards
from draftsmith.features.cache.reader import CacheSource, GpuDirectSource
from draftsmith.features.cache.tiers import DISK, MEMORY, Tiers
from draftsmith.features.mooncake.receiver import Replicas, StreamSource
from draftsmith.features.mooncake.services import engine_settings
from draftsmith.features.sizes import stream_sizes
from draftsmith.features.source import HiddenStates, StatesRequest
from draftsmith.host import GIB
from draftsmith.recipe.schema import Recipe
from draftsmith.target.embedding_and_head import load_embedding_and_head
from draftsmith.transport.store import Link, Store
from draftsmith.transport.writer import RecordWriter, make_ticket
from tests.families import save_family
from tests.features import nodes
from tests.features.helpers import (
    CPU,
    Child,
    Master,
    as_rank,
    reference_states,
    require_mooncake,
    scattered,
    spec_of,
)

AUX_LAYERS = [1, 2, 3, 5]
LENGTHS = [5, 130, 40, 3, 77]
# Six layers in four stages are 0-1, 2-3, 4 and 5, so the third owns no aux layer. Granite scales its
# embeddings and Gemma has windows, which a later stage must not get wrong.
LAYOUTS = {
    "single": ("llama", {}),
    "tp2": ("llama", {"tensor_parallel": 2}),
    "pp4": ("granite", {"pipeline_parallel": 4}),
    "pp2-tp2": ("gemma2", {"pipeline_parallel": 2, "tensor_parallel": 2}),
    "ep2": ("qwen3_moe", {"tensor_parallel": 2, "expert_parallel": True}),
    "pp2-hybrid": ("qwen3_5", {"pipeline_parallel": 2}),
}
STORES = ["mooncake", "host", "host+ssd", "files", "gpudirect"]
WAYS = ["whole", "by-layer"]
FORK = multiprocessing.get_context("fork")


class Stores:
    """Every store, empty. Ranks that are forked from here share the memory and the files."""

    def __init__(self, recipe, spec, corpus, way):
        self.recipe = recipe = recipe.model_copy(deep=True)
        self.spec, self.corpus, self.way, self.layout = spec, corpus, way, spec.layout()
        self.ends, self.pack = load_embedding_and_head(recipe.target, "cpu"), corpus.pack(range(len(LENGTHS)))
        recipe.cache.dir, recipe.cache.disk_gib, self.tiers = recipe.output_dir / way, 1, {}
        for name, rows in (("host", sum(LENGTHS)), ("host+ssd", sum(LENGTHS[:2]))):
            recipe.cache.memory_gib = rows * self.layout.token_bytes / GIB
            self.tiers[name] = Tiers(recipe, self.layout, corpus, RankStore())
        assert [set(each.tier) for each in self.tiers.values()] == [{MEMORY}, {MEMORY, DISK}]
        blank = torch.zeros(sum(LENGTHS), spec.target.hidden_size)
        shards.create(recipe.cache.dir, shards.describe(self.layout, "", self.ends.fingerprint))
        features = HiddenStates(blank.repeat(1, len(AUX_LAYERS)), blank)
        shards.write_shard(recipe.cache.dir, "shard", self.layout, [(self.pack, features)])
        self.cache = CacheSource(recipe, spec, corpus, self.ends)
        with self.cache.files.shards[0].open("r+b") as file:
            self.shard = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)

    def write(self, writer, ticket, documents, first_slot, states):
        writer.write(ticket | {"key": self.way}, documents, first_slot, states)
        for tokens, part in zip(documents, states.split(list(map(len, documents))), strict=True):
            sample = LENGTHS.index(len(tokens))
            records = [tiers.record(sample) for tiers in self.tiers.values()]
            for record in (*records, self.shard[self.cache.files.place(self.cache.records[sample])[1] :]):
                self.layout.write(record, len(part), first_slot, part)

    def readers(self, store):
        sizes, replicas = stream_sizes(self.spec, self.recipe, max(LENGTHS)), Replicas("transformers", [], 1)
        stream = StreamSource(store, replicas, self.layout, sizes, self.ends, RankStore(), True)
        readers = {name: functools.partial(tiers.read, device=CPU) for name, tiers in self.tiers.items()}
        readers |= {"mooncake": functools.partial(stream.read, self.way), "files": self.cache.read}
        if torch.cuda.is_available():
            ends = load_embedding_and_head(self.recipe.target, "cuda")
            try:
                readers["gpudirect"] = GpuDirectSource(self.recipe, self.spec, self.corpus, ends).read
            except UserError as error:
                print(error)
        return readers


def run_rank(rank, size, recipe, spec, stores, master, tickets, plugged):
    """Returns what it produced: a list of passes, each [rows, its own slots, width]."""
    host = nodes.become_node(rank, plugged) if plugged else "127.0.0.1"
    torch.cuda.is_available = lambda: False  # the ranks stay on the processor
    with as_rank(rank, size, recipe.output_dir / "rendezvous"):
        stage, ticket = Stage(recipe.target, recipe.engine, spec, False), tickets.get()
        documents = [tokens.tolist() for tokens in stores["whole"].pack.documents()]
        if not stage.is_writer:
            stage.capture(documents, ticket, None)
            return []
        settings, passes = engine_settings(recipe, spec, Link(master, host, "tcp"), "", max(LENGTHS)), {}
        with closing(RecordWriter(settings, stage.layout)) as writer:

            def write(ticket, documents, first_slot, states):
                stores["by-layer"].write(writer, ticket, documents, first_slot, states)
                passes.setdefault(json.dumps([tokens.tolist() for tokens in documents]), []).append(
                    states.clone()
                )

            stage.capture(documents, ticket, SimpleNamespace(write=write))
            for together, layers in passes.items():
                stores["whole"].write(
                    writer, ticket, json.loads(together), stage.first_slot, torch.cat(layers, 1)
                )
        return [torch.cat(layers, 1).numpy() for layers in passes.values()]


def run_layout(name, is_spread, folder):
    family, sizes = LAYOUTS[name]
    rows = [{"input_ids": np.random.default_rng(n).integers(256, size=n).tolist()} for n in LENGTHS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = Recipe(
        target={"model": save_family(family, folder / "target")},
        draft={"aux_layers": AUX_LAYERS},
        data={"train": str(folder / "rows.jsonl"), "validation_fraction": 0, "max_length": 256},
        train={"pack_tokens": 256},
        engine=sizes,
        output_dir=folder,
    )
    spec, corpus, size = (
        spec_of(recipe),
        prepare(recipe),
        recipe.engine.tensor_parallel * recipe.engine.pipeline_parallel,
    )
    stores = {way: Stores(recipe, spec, corpus, way) for way in WAYS}
    host, tickets, plugged = "127.0.0.1", FORK.SimpleQueue(), None
    if is_spread:
        nodes.become_hub()
        host, plugged = nodes.HUB, FORK.Barrier(size + 1)
    with Master(folder, host) as master, ExitStack() as stack:
        arguments = (size, recipe, spec, stores, master.address, tickets, plugged)
        ranks = [stack.enter_context(Child(run_rank, rank, *arguments, context=FORK)) for rank in range(size)]
        if is_spread:
            nodes.plug_in(size, plugged)
        store = stack.enter_context(closing(Store(Link(master.address, host, "tcp"), 16 << 20)))
        store.put(dict.fromkeys(WAYS, store.new_buffer(1, CPU)), store.segment)
        for _ in ranks:
            tickets.put(make_ticket(store, "", with_final=True))
        produced = np.concatenate([np.concatenate(each) for rank in ranks if (each := rank.result())], 1)
        pack, found = stores["whole"].pack, {}
        for way in WAYS:
            for kind, read in stores[way].readers(store).items():
                found[kind, way] = [
                    (request, read(request).aux.cpu().numpy(), read(request).final.cpu().numpy())
                    for request in (StatesRequest.whole(pack), scattered(pack), scattered(pack, readers=2))
                ]
    return produced, reference_states(recipe, pack, AUX_LAYERS).numpy(), found


@functools.cache
def outcome_of(name, is_spread):
    require_mooncake()
    if is_spread and (reason := nodes.why_no_nodes()):
        return reason
    with tempfile.TemporaryDirectory() as folder, Child(run_layout, name, is_spread, Path(folder)) as child:
        try:
            return child.result()
        except (AssertionError, UserError) as error:  # kept, so that a broken layout runs only once
            return RuntimeError(str(error))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    ("layout", "where"),
    [(layout, "one-node") for layout in LAYOUTS] + [(layout, "nodes") for layout in list(LAYOUTS)[:4]],
)
def test_every_byte_lands_at_its_layer_and_row(layout, where, store, way):
    outcome = outcome_of(layout, where == "nodes")
    if isinstance(outcome, str):
        pytest.skip(outcome)
    if isinstance(outcome, RuntimeError):
        pytest.fail(str(outcome))
    produced, reference, found = outcome
    if store == "gpudirect" and (store, way) not in found:
        pytest.skip("no GPU with GPUDirect Storage")
    # The shapes agree only if each layer was written by exactly one rank.
    np.testing.assert_allclose(produced, reference, atol=1e-3, rtol=1e-3)
    for request, aux, final in found[store, way]:
        assert aux.tobytes() == produced[request.aux_rows, :-1].tobytes()
        assert final.tobytes() == produced[request.final_rows, -1].tobytes()
