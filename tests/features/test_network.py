"""What a run opens to the network, and which network it takes."""

import multiprocessing
import os
import socket
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from draftsmith.engines import processes
from draftsmith.errors import UserError
from draftsmith.features.sizes import MIN_SEGMENT
from draftsmith.transport.record import Layout, record_name
from draftsmith.transport.store import Link, Store, object_key
from draftsmith.transport.writer import RecordWriter, Settings, make_ticket
from tests.features import nodes
from tests.features.helpers import CPU, Child, Master, require_mooncake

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


def writer_at(master):
    settings = Settings(Link(master.address, "127.0.0.1", "tcp"), "transformers", "", "", 1, 1 << 20)
    return closing(RecordWriter(settings, Layout((1,), 4, torch.float32)))


def count_lost(writer, key, samples):
    """Of samples of one token, which a new trainer asks for."""
    with closing(Store(writer.store.link, MIN_SEGMENT)) as trainer:
        trainer.put({key: trainer.new_buffer(1, CPU)}, trainer.segment)
        documents = [[token] for token in range(samples)]
        writer.write(make_ticket(trainer, key, with_final=True), documents, 0, torch.ones(samples, 2, 4))
        writer._sender.submit(int).result()
        return len(trainer.missing([object_key(key, record_name(tokens), 1) for tokens in documents]))


def test_a_pack_of_thousands_of_samples_arrives_whole(master):
    with writer_at(master) as writer:
        assert count_lost(writer, "many", 3000) == 0


def lost_by_three_trainers_on_two_ports(folder):
    nodes.become_hub()
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")  # here, a port is free again at once
    os.environ.update(MC_MIN_RPC_PORT="15000", MC_MAX_RPC_PORT="15003")  # the writer takes two
    with Master(folder) as master, writer_at(master) as writer:
        return [count_lost(writer, f"trainer-{number}", 1) for number in range(3)]


def test_an_engine_reaches_a_trainer_that_has_an_earlier_trainers_ports(tmp_path):
    require_mooncake()
    if reason := nodes.why_no_nodes():
        pytest.skip(reason)
    with Child(lost_by_three_trainers_on_two_ports, tmp_path) as hub:
        assert hub.result() == [0, 0, 0]


def test_a_chosen_port_is_kept_for_its_server(monkeypatch):
    port = processes.free_port()
    monkeypatch.setattr(processes, "PORTS", [port] * 50)
    with pytest.raises(UserError, match="Cannot listen"):
        processes.free_port()
    socket.create_server(("127.0.0.1", port)).close()
