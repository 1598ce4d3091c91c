"""The HTTP client and its deadline, against servers and proxies on loopback."""

import base64
import os
import select
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from provisioner.backend import CancelToken, Deadline, HttpClient, HttpError, time_left
from provisioner.testing import make_backend, silent_server, wait_for
from slow_server import BODY_FOREVER, HEADERS_FOREVER, slow_server


class Handler(BaseHTTPRequestHandler):
    """Both a server and a proxy. It answers with the request's path."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.client_address, self.headers["Proxy-Authorization"]))
        body = f'{{"path": "{self.path}"}}'.encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        self.close_connection = self.path == "/hang-up"

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        self.close_connection = True
        port = int(self.path.rpartition(":")[2])
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def finish(self):
        super().finish()
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.server.ended.append(self.client_address)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed one, with its key, for servers and clients alike."""
    path = tmp_path_factory.mktemp("tls") / "lab.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab"
    names = "subjectAltName=DNS:lab.invalid,IP:127.0.0.1"
    made = subprocess.run(
        [*command.split(), "-addext", names, "-keyout", "-"], capture_output=True, check=True
    )
    path.write_bytes(made.stdout)
    return path


@pytest.fixture
def serve(certificate):
    def serve(scheme="http", *, client_certificate=False):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if scheme == "https":
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
            tls.load_cert_chain(certificate)
            tls.verify_mode = ssl.CERT_REQUIRED if client_certificate else ssl.CERT_NONE
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests, server.ended, server.url = [], [], f"{scheme}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield serve


def get(client, path="/", seconds=30):
    with Deadline(seconds):
        return client.request("GET", path, {}).body.decode()


def test_an_inner_deadline_never_ends_later_than_an_outer_one():
    token = CancelToken()
    with Deadline(100, token):
        with Deadline(1000) as inner:
            assert 50 < time_left() <= 100
        with Deadline(0) as over:
            assert over.expired
            assert time_left() > 0
        assert not inner.expired
        token.cancel()
        assert inner.expired
    assert not Deadline.current().expired


def test_a_connection_is_reused_until_either_side_closes_it(serve):
    server = serve()
    client = HttpClient(server.url)
    for path in ("/a", "/b", "/hang-up"):
        assert path in get(client, path)
    wait_for(lambda: server.ended, "the server to close the connection")
    get(client)
    assert len(set(server.requests[:3])) == 1
    assert len(set(server.requests)) == 2
    with client.stream("GET", "/", {}) as reply:  # a request that is under way at `close`
        client.close()
        assert b"".join(reply.chunks)
    wait_for(lambda: len(server.ended) == 2, "the client to close the connection")


def test_a_body_that_was_not_read_is_not_taken_for_the_next_reply(serve):
    client = HttpClient(f"{serve().url}/base/")
    with client.stream("GET", "/first", {}) as reply:
        assert reply.status == 200
    assert "/base/second" in get(client, "/second")


@pytest.mark.parametrize(
    "start",
    [
        b"HTTP/1.1 200 ",
        HEADERS_FOREVER,
        BODY_FOREVER,
        b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffff\r\n",
    ],
)
def test_a_reply_that_never_ends_meets_the_deadline(start):
    with slow_server(start) as port, pytest.raises(HttpError) as caught:
        get(HttpClient(f"http://127.0.0.1:{port}"), seconds=0.3)
    assert caught.value.timed_out


def test_a_slow_handshake_or_proxy_meets_the_deadline():
    long_tls_record = b"\x16\x03\x03\x3f\xff"
    with slow_server(long_tls_record) as port, pytest.raises(HttpError, match="in time"):
        get(HttpClient(f"https://127.0.0.1:{port}"), seconds=0.5)
    with slow_server(HEADERS_FOREVER) as port, pytest.raises(HttpError, match="in time"):
        get(HttpClient("https://127.0.0.1:1", proxy=f"http://127.0.0.1:{port}"), seconds=0.5)


def test_requests_that_time_out_leave_no_thread_and_no_socket():
    with silent_server() as port:
        client = HttpClient(f"http://127.0.0.1:{port}")
        threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        for _ in range(30):
            with pytest.raises(HttpError, match="in time"):
                get(client, seconds=0.02)
        assert threading.active_count() <= threads + 1
        assert len(os.listdir("/proc/self/fd")) <= files  # noqa: PTH208


def test_another_thread_can_cancel_a_request():
    token, receiving = CancelToken(), threading.Event()

    def read(client):
        with Deadline(3600, token), client.stream("GET", "/", {}) as reply:
            for _ in reply.chunks:
                receiving.set()

    with ThreadPoolExecutor() as threads, slow_server(BODY_FOREVER) as port:
        reading = threads.submit(read, HttpClient(f"http://127.0.0.1:{port}"))
        assert receiving.wait(30)
        token.cancel()
        assert reading.exception(30).timed_out


def test_a_certificate_must_be_trusted_and_have_the_right_name(serve, certificate):
    url, tls = serve("https").url, ssl.create_default_context(cafile=certificate)
    assert get(HttpClient(url, tls, tls_name="lab.invalid"))
    for client in (HttpClient(url), HttpClient(url, tls, tls_name="other.invalid")):
        with pytest.raises(HttpError) as caught:
            get(client)
        assert caught.value.bad_certificate


@pytest.mark.parametrize("proxy_scheme", ["http", "https"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_proxy_and_the_authorities_of_the_environment(
    serve, certificate, monkeypatch, scheme, proxy_scheme
):
    server, proxy = serve(scheme), serve(proxy_scheme)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv(f"{scheme}_proxy", proxy.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # for the proxy's own certificate
    expected = "/a" if scheme == "https" else f"{server.url}/a"
    assert f'"{expected}"' in get(HttpClient.from_environment(server.url), "/a")
    assert [password for _, password in proxy.requests] == ["Basic " + base64.b64encode(b"me:p@ss").decode()]
    assert not any(password for _, password in server.requests)
    monkeypatch.setenv("no_proxy", "127.0.0.0/8")
    get(HttpClient.from_environment(server.url))
    assert len(proxy.requests) == 1


def test_a_bad_proxy_is_named_without_its_password():
    with pytest.raises(HttpError, match="the proxy is not of the form") as caught:
        HttpClient("https://127.0.0.1:1", proxy="socks5://me:s3cret@127.0.0.1:1")
    assert "s3cret" not in str(caught.value)


def test_a_kubeconfig_with_a_client_certificate_and_a_proxy(serve, certificate, tmp_path):
    server, proxy = serve("https", client_certificate=True), serve()
    data = base64.b64encode(certificate.read_bytes()).decode()
    cluster = {"server": f"{server.url}/k8s/c1", "certificate-authority-data": data}
    cluster |= {"proxy-url": proxy.url, "tls-server-name": "lab.invalid"}
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"client-certificate-data": data, "client-key": str(certificate)}}],
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    backend = make_backend({"type": "kubernetes", "kubeconfig": str(tmp_path / "config"), "timeout": "2m"})
    for _ in range(2):
        assert backend.api.call("GET", "/version") == {"path": "/k8s/c1/version"}
    backend.close()
    assert proxy.requests == [(f"127.0.0.1:{server.server_port}", None)]


def test_a_header_with_a_line_break_is_refused_without_showing_it():
    with Deadline(60), pytest.raises(HttpError, match="Authorization has a line break") as error:
        HttpClient("http://127.0.0.1:1").request("GET", "/", {"Authorization": "Bearer secret\nmore"})
    assert "secret" not in str(error.value)
