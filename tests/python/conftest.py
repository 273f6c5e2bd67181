import os

import pytest
from support import Daemon

import tensord
from tensord import _pickling


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # For scripts/check_skips.py. A test may run pytest again, so each process has a report of its own.
    if folder := os.environ.get("TENSORD_TEST_REPORTS"):
        config.option.xmlpath = f"{folder}/pytest-{os.getpid()}.xml"


@pytest.fixture
def daemon(monkeypatch):
    """A private daemon, which `tensord.connect()` finds in this test and in its children."""
    with Daemon() as started:
        monkeypatch.setenv("TENSORD_SOCKET", started.socket)
        yield started
        # Or the next test would find a client of this daemon there.
        _pickling._clients.clear()


@pytest.fixture
def client(daemon):
    with tensord.connect(daemon.socket) as connected:
        yield connected
