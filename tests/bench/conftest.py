import pytest

from draftsmith.engines import client, dispatch, replica
from tests.bench.server import FaultyServer


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_PAUSE", 0.005)
    monkeypatch.setattr(replica, "MAX_PAUSE", 0.02)
    monkeypatch.setattr(client, "GREETING_PAUSE", 0)
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)


@pytest.fixture
def serve(tiny_target):
    servers = []

    def start(*arguments, folder=tiny_target, **options):
        servers.append(FaultyServer(folder, *arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
