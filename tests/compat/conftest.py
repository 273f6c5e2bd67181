import contextlib

import pytest
from peer import Peer
from service import Service
from versions import RELEASES, Version


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    return Version.today(tmp_path_factory.mktemp("today"))


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return Version.released(request.param)


@pytest.fixture(scope="session")
def todays_clients(today, tmp_path_factory):
    return today.compile_clients(tmp_path_factory.mktemp("clients"), [today])


@pytest.fixture(scope="session")
def clients(release, today, todays_clients, tmp_path_factory):
    return release.compile_clients(tmp_path_factory.mktemp("clients"), [release, today]) + todays_clients


@pytest.fixture(params=["released daemon", "today's daemon"])
def service(request, release, today):
    with Service(release if request.param == "released daemon" else today) as started:
        yield started


@pytest.fixture
def peers(service, clients):
    """One running client of each version and language."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Peer(program, service.socket)) for program in clients]
        for peer in started:
            peer.check_library()
        yield started
