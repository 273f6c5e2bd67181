"""Ends that know neither groups nor streams, on a channel with those that do."""

import contextlib

import pytest
from peer import SMALL, Peer, elements, expected
from service import Service
from support import PATIENCE, eventually

import tensord

pytestmark = pytest.mark.parametrize("release", ["0.1.0"], indirect=True)


@pytest.fixture
def service(today):
    with Service(today) as started:
        yield started


@pytest.fixture
def client(service):
    with tensord.connect(service.socket) as connected:
        yield connected


@pytest.fixture
def old(service, clients):
    with Peer(clients[0], service.socket) as peer:
        peer.check_library()
        yield peer


def test_an_old_sender_has_one_member_at_a_time(service, client, old):
    members = [client.receiver("c", group="g") for _ in range(2)]
    old.ask("sender", "c")
    members.append(client.receiver("c", group="g"))
    for seed in (0, 2, 4):
        assert old.number("send", seed, SMALL) == old.number("send", 8, SMALL) == 1
        ((member, message),) = [(member, message) for member in members if (message := member.try_recv())]
        assert message.value.numpy().tolist() == elements(seed, SMALL).tolist()
        service.crash()
        members.remove(member)
        member.close()
        # It cannot pass on what was queued.
        eventually(lambda: not members or sum(member.dropped for member in members) > 0)
    with client.receiver("c", group="g") as late:
        assert old.number("send", 6, SMALL) == 1
        assert late.recv(PATIENCE).value.numpy()[0] == elements(6, 1)[0]


def test_an_old_sender_gets_answers_and_sees_a_failure_as_unavailable(client, old):
    with client.receiver("c", group="g") as member:
        old.ask("sender", "c")
        old.tell("request", 0, SMALL)
        member.recv(PATIENCE).reply(elements(2, SMALL))
        assert old.hear()[1:] == expected(2, SMALL)
        for answer in (lambda m: m.fail("no"), lambda m: m.fail("no" * 999), lambda m: m.reply(b"part", more=True)):
            old.tell("request", 0, SMALL)
            answer(request := member.recv(PATIENCE))
            with pytest.raises(AssertionError, match="error Unavailable"):
                old.hear()
            request.close()


def test_an_old_receiver_answers_a_stream_with_one_part(client, old):
    old.ask("receiver", "c")
    with client.sender("c") as sender, contextlib.closing(sender.stream(elements(0, SMALL), timeout=PATIENCE)) as parts:
        assert old.value("recv") == expected(0, SMALL)
        old.ask("reply", 2, SMALL)
        assert [part.value.numpy()[0] for part in parts] == [elements(2, 1)[0]]
