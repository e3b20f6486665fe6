"""Which protocol and devices a run takes, and the trial that comes first."""

import os

import pytest
import torch

from draftsmith.engines.processes import free_port
from draftsmith.engines.stream import rdma, store
from draftsmith.engines.stream.check import check_transport
from draftsmith.engines.stream.links import link_to
from draftsmith.errors import UserError
from draftsmith.recipe import EngineSection
from tests.features.helpers import children_of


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
