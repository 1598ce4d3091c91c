"""The limits on clients, with real sockets to the test's own server."""

import asyncio
import contextlib
import socket
import threading
from collections import Counter
from functools import partial

import pytest

from cycles import Script
from lab.host import wait_for
from provisioner.service import rationing
from provisioner.service import server as limits
from provisioner.service.replies import Refusal, Reply


@pytest.fixture
def script():
    return Script(service={"user_header": "X-User"})


@pytest.fixture
def send(server):
    """Opens a connection, and sends the bytes."""
    with contextlib.ExitStack() as sockets:

        def send(data, source="127.0.0.1"):
            address = ("127.0.0.1", server.port)
            client = sockets.enter_context(socket.create_connection(address, 60, (source, 0)))
            client.sendall(data)
            return client

        yield send


def get(route, user="alice"):
    return f"GET {route} HTTP/1.1\r\nX-User: {user}\r\n\r\n".encode()


def read(client):
    """All that arrives until the server closes."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := client.recv(2**20):
            data += more
    return data


def status(client):
    return int(read(client)[9:12] or 0)


def test_what_is_malformed_or_too_large_is_refused(server, send):
    requests = {
        b"GET /healthz HTTP/1.0\n\n": 200,
        b"GET //viewer HTTP/1.1\r\nCookie: " + b"c" * 30_000 + b"\r\n\r\n": 200,
        b"GET /" + b"a" * 40_000: 431,
        b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 200: 431,
        b"GET / HTTP/1.1\r\n" + (b"A: " + b"b" * 9000 + b"\r\n") * 4: 431,
        get("/status?" + "a=b&" * 200): 400,
        b"\x16\x03\x01\r\n\r\n": 400,
        b"\r\n": 400,
        b"GET / HTTP/1.1\r\nX-User : olga\r\n\r\n": 400,
        b"GET / HTTP/1.1\r\nA: b\rX-User: olga\r\n\r\n": 400,
        b"GET /viewer HTTP/1.1\r\nX-User: alice\r\nx-user: olga\r\n\r\n": 400,
        b"GET /\xff HTTP/1.1\r\n\r\n": 404,
        b"POST / HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n": 501,
    }
    assert [status(send(each)) for each in requests] == list(requests.values())
    assert read(send(b"HEAD / HTTP/1.1\r\n\r\n")).endswith(b"\r\n\r\n")
    assert rb'"name": "\u00e0 \u00c5"' in read(send(get("/viewer", "à Å")))  # they end in A0 and 85


def test_silent_clients_keep_nobody_out(server, send, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CONNECTIONS", 10)
    monkeypatch.setattr(limits, "READ_TIMEOUT", 600)
    elsewhere = send(b"GET /viewer HTTP/1.1\r\n", "127.0.0.2")
    silent = [send(b"GET /") for _ in range(50)]
    assert status(send(get("/healthz"))) == 200
    assert [read(each) for each in silent[:40]] == [b""] * 40
    elsewhere.sendall(b"\r\n")
    assert status(elsewhere) == 200


def test_a_slow_client_is_cut_off_although_it_never_stops(server, send, monkeypatch):
    monkeypatch.setattr(limits, "READ_TIMEOUT", 0.3)
    monkeypatch.setattr(limits, "WRITE_TIMEOUT", 0.3)
    writer = send(b"GET /")

    def is_closed():
        try:
            return not writer.send(b"a")
        except ConnectionError:
            return True

    wait_for(is_closed, "the slow writer to be cut off")
    made = threading.Event()
    server.routes.add("/large", lambda _: made.set() or Reply(200, bytes(2**25)))
    reader = send(get("/large"))
    assert made.wait(60)
    wait_for(lambda: reader.recv(1) and not server._server._connections, "the slow reader to be cut off")
    assert len(read(reader)) < 2**25
    monkeypatch.setattr(limits, "WRITE_TIMEOUT", 60)
    assert len(read(send(get("/large"))).partition(b"\r\n\r\n")[2]) == 2**25


def test_one_viewers_costly_requests_delay_no_other(script, server, send):
    server.show(script.next())
    may_end, began = threading.Event(), Counter()

    def costly(request):
        began[request.viewer.name] += 1
        assert request.viewer.name == "bob" or may_end.wait(60)
        return Reply(200, b"")

    server.routes.add("/costly", costly, costly=True)
    many = [send(get("/costly")) for _ in range(rationing.MOST_OF_ONE_CLIENT)]
    try:
        wait_for(lambda: began["alice"] == 2, "her two threads")
        refused = [
            send(get(route)) for route in ("/costly", "/status?pilots=all", "/jobs?q=1", "/explain?job=1")
        ]
        for reply in map(read, refused):
            assert reply.startswith(b"HTTP/1.1 429") and b"Retry-After: " in reply
        assert [status(send(get(route))) for route in ("/healthz", "/status", "/")] == [200] * 3
        assert status(send(get("/costly", "bob"))) == 200
        assert began == {"alice": 2, "bob": 1}
    finally:
        may_end.set()
    assert {status(each) for each in many} == {200}


async def test_time_is_shared_and_what_is_used_up_is_refused(monkeypatch):
    monkeypatch.setattr(rationing, "LONGEST_WAIT", 0.2)
    # Each request counts as 5 s, and the shares are so small that nothing is paid back during the test.
    monkeypatch.setattr(rationing, "BURST", 900)
    shared = rationing.Rationing(rationing.COSTLY._replace(share=0.02, least_charge=5))

    async def ask(client):
        try:
            return (await shared.run(client, partial(Reply, 200, b""))).status
        except Refusal as refusal:
            return refusal.status

    assert [await ask("alice") for _ in range(3)] == [200, 200, 429]
    assert [await ask(name) for name in ("bob", "carol", "dave")] == [200, 200, 503]


async def test_clients_take_turns_and_a_full_queue_has_room_for_a_newcomer():
    shared, order = rationing.Rationing(rationing.CHEAP), []

    def ask(client):
        return shared.run(client, lambda: order.append(client) or Reply(200, b""))

    many = [ask(name) for name in "abcdef" for _ in range(rationing.MOST_OF_ONE_CLIENT)]
    *replies, last = await asyncio.gather(*many, ask("newcomer"), return_exceptions=True)
    assert {each.status for each in replies} == {200, 503} and last.status == 200
    assert order.index("newcomer") < 10 and len(order) <= rationing.MOST_WAITING
