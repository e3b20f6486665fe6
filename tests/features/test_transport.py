"""Which protocol and devices a run takes, and the trial that comes first."""

import logging
import os
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from draftsmith.engines.processes import free_port
from draftsmith.engines.vllm import pages
from draftsmith.errors import UserError
from draftsmith.features.mooncake import start
from draftsmith.features.mooncake.transport_check import check_transport
from draftsmith.recipe.schema import EngineSection
from draftsmith.transport import links, rdma, store
from draftsmith.transport.links import link_to
from draftsmith.transport.record import Layout, record_name
from draftsmith.transport.writer import RecordWriter, Settings, make_ticket
from tests.features.helpers import CPU, Child, as_rank, children_of, losses_of, using


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """A made-up sysfs: three InfiniBand cards, one on Ethernet, one that is down, and an EFA."""
    folder = tmp_path / "sysfs"
    for name, layer, rate, state, driver in [
        ("mlx5_0", "InfiniBand", 400, "4: ACTIVE", "mlx5_core"),
        ("mlx5_1", "InfiniBand", 400, "4: ACTIVE", "mlx5_core"),
        ("mlx5_10", "InfiniBand", 2.5, "4: ACTIVE", "mlx5_core"),
        ("mlx5_2", "Ethernet", 100, "4: ACTIVE", "mlx5_core"),
        ("mlx5_3", "InfiniBand", 400, "1: DOWN", "mlx5_core"),
        ("rdmap0", "Unknown", 3200, "4: ACTIVE", "efa"),
    ]:
        (port := folder / name / "ports/1").mkdir(parents=True)
        for file, text in {"state": state, "link_layer": layer, "rate": f"{rate} Gb/sec (4X)"}.items():
            (port / file).write_text(f"{text}\n")
        (folder / name / "device").mkdir()
        (folder / name / "device/driver").symlink_to(tmp_path / "drivers" / driver)
    (folder / "uverbs0").touch()
    monkeypatch.setattr(rdma, "DEVICES", folder)
    monkeypatch.setattr(rdma, "VERBS", folder)
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    return folder


@pytest.mark.parametrize(
    ("allowed", "chosen"),
    [
        ("", "mlx5_0 mlx5_1 mlx5_10"),
        ("mlx5_1", "mlx5_1 mlx5_10"),
        ("=mlx5_1", "mlx5_1"),
        ("=mlx5_0:2,mlx5_1:1", "mlx5_1"),
        ("^mlx5_1", "mlx5_0"),
        ("^=mlx5_1", "mlx5_0 mlx5_10"),
        ("^=mlx5_0:2,mlx5_10:1", "mlx5_0 mlx5_1"),
        ("^=mlx5_0,mlx5_1", "mlx5_2"),
        ("mlx5_3,rdmap", ""),
    ],
)
def test_devices_are_active_of_one_link_layer_and_those_that_nccl_may_use(
    allowed, chosen, cards, monkeypatch
):
    monkeypatch.setenv("NCCL_IB_HCA", allowed)
    assert rdma.rdma_devices() == chosen.split()


def test_a_container_that_was_given_no_device_has_none(cards):
    (cards / "uverbs0").unlink()
    assert rdma.rdma_devices() == []


def test_auto_takes_rdma_only_off_loopback(cards, master):
    def chosen(**keys):
        return link_to(master.address, EngineSection(**keys)).describe()

    assert chosen() == chosen(host="10.77.0.1", protocol="tcp") == "TCP"
    assert chosen(host="10.77.0.1") == chosen(protocol="rdma") == "RDMA (mlx5_0,mlx5_1,mlx5_10)"
    assert chosen(host="10.77.0.1", rdma_devices="mlx5_2") == "RDMA (mlx5_2)"


def test_the_check_leaves_nothing_behind(master, tmp_path):
    before = set(children_of(os.getpid()))
    for section in (EngineSection(), EngineSection(master=master.address)):
        assert check_transport(section, tmp_path) == "Hidden states travel over TCP."
    assert set(children_of(os.getpid())) <= before and not any(tmp_path.iterdir())
    assert master.metric("master_key_count") == 0


def test_the_check_names_the_keys_to_set(master, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"engine\.master"):
        check_transport(EngineSection(master=f"127.0.0.1:{free_port()}"), tmp_path)
    with pytest.raises(UserError, match=r"RDMA \(absent\) failed.*engine.rdma_devices.*engine.protocol=tcp"):
        check_transport(EngineSection(protocol="rdma", rdma_devices="absent"), tmp_path)
    monkeypatch.setattr(store.Store, "read", lambda self, buffer, ranges: buffer.zero_())
    with pytest.raises(UserError, match=r"not those that were sent.*engine\.host"):
        check_transport(EngineSection(), tmp_path)


@pytest.mark.parametrize(("cuda", "suffix"), [("13.0", "-cuda13"), ("12.8", ""), (None, "-non-cuda")])
def test_the_advised_wheel_matches_torch(cuda, suffix, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert store.mooncake_wheel() == f"mooncake-transfer-engine{suffix}"


def test_auto_falls_back_when_the_nodes_own_trial_fails(master, monkeypatch, tmp_path):
    monkeypatch.setattr(links, "is_loopback", lambda host: False)
    said = check_transport(EngineSection(master=master.address, rdma_devices="absent"), tmp_path)
    assert "RDMA (absent) failed" in said and "TCP instead" in said and "engine.rdma_devices" in said


def train_where_rdma_fails(where, rank, recipe_file, overrides):
    """With no RDMA device at hand, TCP stands in for it, and the fault is planted."""
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger(start.__name__).addHandler(handler)
    protocols, read, connect = [], store.Store.read, store.Store.reconnect

    def working_link(master, section):
        has_device = not (where == "no-device" and rank == 1)
        return store.Link(master, "127.0.0.1", "rdma" if has_device else "tcp"), ""

    def reconnect(self):
        protocols.append(link := self.link)
        self.link = link.over_tcp()
        connect(self)
        self.link = link

    def broken_read(self, buffer, ranges):
        if self.link.protocol == "rdma" and where == ("leader", "follower")[rank]:
            raise store.Lost("the transfer broke off")
        read(self, buffer, ranges)

    start.working_link, store.Store.read, store.Store.reconnect = working_link, broken_read, reconnect
    with as_rank(rank, 2, recipe_file.with_name("rendezvous")):
        return losses_of(recipe_file, "run", *overrides), protocols[-1].protocol, warnings


@pytest.mark.parametrize("where", ["nowhere", "no-device", "leader", "follower"])
def test_all_ranks_fall_back_together_with_one_warning(where, recipe_file, master, engine, local_losses):
    overrides = [*using(master, engine), "parallel.ulysses=2"]
    with (
        Child(train_where_rdma_fails, where, 0, recipe_file, overrides) as first,
        Child(train_where_rdma_fails, where, 1, recipe_file, overrides) as second,
    ):
        (losses, protocol, warnings), (_, other_protocol, other_warnings) = first.result(), second.result()
    assert losses == pytest.approx(local_losses, rel=1e-4) and not other_warnings
    assert protocol == other_protocol == ("rdma" if where == "nowhere" else "tcp")
    assert ["TCP instead" in warning for warning in warnings] == ([] if where == "nowhere" else [True])
    assert master.metric("master_key_count") == 0


def test_an_engine_on_rdma_sends_bounded_pieces_to_a_trainer_on_tcp(master, monkeypatch):
    link, layout = store.Link(master.address, "127.0.0.1", "tcp"), Layout((1, 2), 4, torch.float32)
    settings = Settings(replace(link, protocol="rdma"), "vllm", "", "", 1, 1 << 20)
    cache, blocks, tokens = torch.randn(9, 3, 8, 4), [7, 2, 5, 0, 3, 8], list(range(35))
    monkeypatch.setattr(pages, "MAX_PIECE_BYTES", 2 * cache[0].nbytes)
    pieces = list(pages.read_pages(cache, blocks, 0, len(tokens)))
    assert torch.equal(torch.cat(list(pages.read_pages(cache, blocks, 11, 35))), torch.cat(pieces)[11:])
    assert [len(piece) for piece in pieces] == [16, 16, 3]
    with closing(RecordWriter(settings, layout)) as writer, closing(store.Store(link, 16 << 20)) as trainer:
        trainer.put({"paged": (buffer := trainer.new_buffer(35 * 16, CPU))}, trainer.segment)
        writer.write_pieces(make_ticket(trainer, "paged", with_final=True), [tokens], range(3), pieces)
        writer._sender.submit(int).result()
        assert writer.store.link == link
        for slot in range(3):
            trainer.read(buffer, {store.object_key("paged", record_name(tokens), slot): [(0, 0, 35 * 16)]})
            expected = torch.stack([cache[blocks[row // 8], slot, row % 8] for row in tokens])
            assert torch.equal(buffer.view(torch.float32).view(35, 4), expected)
