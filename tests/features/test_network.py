"""What a run opens to the network, and which network it takes."""

import multiprocessing
import socket
from contextlib import closing

import psutil
import pytest

from draftsmith.engines.stream import store
from draftsmith.engines.stream.store import Link, Store
from tests.features import nodes
from tests.features.helpers import Child, Master, require_mooncake

FORK = multiprocessing.get_context("fork")


def count_reachable(plugged, ports):
    nodes.become_node(0, plugged)
    reached = 0
    for port in ports.get():
        with socket.socket() as probe:
            reached += probe.connect_ex((nodes.HUB, port)) == 0
    return reached


def ports_reachable_from_another_node(folder, host):
    nodes.become_hub()
    plugged, ports = FORK.Barrier(2), FORK.SimpleQueue()
    with Child(count_reachable, plugged, ports, context=FORK) as other, Master(folder, host) as master:
        nodes.plug_in(1, plugged)
        with closing(Store(Link(master.address, host, "tcp"))):
            ours = [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]
            ports.put(ours)
            return len(ours), other.result()


@pytest.mark.parametrize("host", ["127.0.0.1", nodes.HUB])
def test_a_client_on_loopback_cannot_be_reached_from_another_node(host, tmp_path):
    require_mooncake()
    if reason := nodes.why_no_nodes():
        pytest.skip(reason)
    with Child(ports_reachable_from_another_node, tmp_path, host) as hub:
        opened, reached = hub.result()
    assert opened >= 2 and reached == (opened if host == nodes.HUB else 0)


@pytest.mark.parametrize(
    ("state", "verbs", "protocol"),
    [("4: ACTIVE", "uverbs0", "rdma"), ("1: DOWN", "uverbs0", "tcp"), ("4: ACTIVE", "other", "tcp")],
)
def test_rdma_is_chosen_only_where_it_can_be_used(state, verbs, protocol, tmp_path, monkeypatch):
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "mlx5_0/ports/1/state").write_text(state)
    (tmp_path / verbs).touch()
    monkeypatch.setattr(store, "RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(store, "RDMA_VERBS", tmp_path)
    assert store.choose_protocol("auto") == protocol
