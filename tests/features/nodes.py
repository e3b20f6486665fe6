"""Simulated nodes: network namespaces on one bridge. They have no names, so they go with their processes."""

import ctypes
import os
import shutil
import subprocess

CLONE_NEWNET = 0x40000000
HUB = "10.77.0.1"


def why_no_nodes():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return "iproute2 is not installed"
    trial = "ip link add name one type veth peer name two && ip link add name three type bridge"
    done = subprocess.run(["unshare", "--net", "sh", "-c", trial], capture_output=True, text=True)
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _leave_network():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    _ip("link set lo up")


def become_hub():
    _leave_network()
    _ip("link add name hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up")


def become_node(number, plugged):
    """In a child of the hub, which calls `plug_in` once it has seen the wire. Returns the node's address."""
    address = f"10.77.0.{number + 2}"
    _leave_network()
    _ip(f"link add name eth0 type veth peer name wire{number} netns {os.getppid()}")
    _ip(f"address add {address}/24 dev eth0", "link set eth0 up")
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    plugged.wait(300)
    plugged.wait(300)
    return address


def plug_in(count, plugged):
    plugged.wait(300)
    _ip(*(f"link set wire{number} master hub up" for number in range(count)))
    plugged.wait(300)
