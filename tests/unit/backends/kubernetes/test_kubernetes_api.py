"""Faults that a real API server will not show on request, from a scripted one on loopback."""

import json
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests

from provisioner.backend import BackendError, Changed, HttpClient, NoCapacity, Refusal, Rejected
from provisioner.model import Cause, Group, Launch, Pilot, Program, Shape
from provisioner.testing import make_backend, wait_for
from provisioner_kubernetes import credentials, draining
from provisioner_kubernetes.cache import Cache
from provisioner_kubernetes.credentials import CredentialsError, FileCredentials

PROGRAM = Program("image", {}, "/token", "/scratch", 600, 5, 10000)
LAUNCH = Launch(Pilot("new", Group("site", "default", Shape(1, 64, 64))), PROGRAM)
REVIEWS = "selfsubjectaccessreviews"
SECRET = "s3cr3t-t0ken"


def pod(name, version, backend="site", **status):
    meta = {
        "name": name,
        "uid": name,
        "labels": {"pilot-provisioner/backend": backend},
        "resourceVersion": str(version),
        "creationTimestamp": "2026-01-01T00:00:00Z",
    }
    return {"metadata": meta, "spec": {}, "status": status}


def page(*items, **meta):
    return 200, {"items": items, "metadata": {"resourceVersion": "10", **meta}}


class Handler(BaseHTTPRequestHandler):
    """Answers from `server.script`: ("GET", "pods") -> replies, of which the last is repeated."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        url, server = urlsplit(self.path), self.server
        query, what = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        method = "WATCH" if "watch" in query else self.command
        if method == "DELETE":
            server.deleted[what] = json.loads(body)
        server.requests.append((method, what, query.get("continue"), self.headers["Authorization"]))
        with suppress(OSError):
            if method == "WATCH":
                return self.stream(server.events if what == "pods" else queue.Queue())
            replies = server.script.get((method, what), [page()])
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            return self.misbehave(reply) if isinstance(reply, bytes) else self.reply(*reply)

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def reply(self, status, body, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        for header in (("Content-Length", len(data)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def misbehave(self, start):
        """Hang up, or after `start` send a byte at a time for ever."""
        self.close_connection = True
        self.wfile.write(start)
        while start and not self.server.done.wait(0.02):
            self.wfile.write(b" ")

    def stream(self, events):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while not self.server.done.is_set():
            with suppress(queue.Empty):
                kind, item = events.get(timeout=0.05)
                line = json.dumps({"type": kind, "object": item}).encode() + b"\n"
                for part in (line[:9], line[9:]):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.events, server.done = {}, [], queue.Queue(), threading.Event()
        server.deleted = {}  # the options, by the object's name
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def backend(server, monkeypatch, tmp_path):
    """Signed in without the kubeconfig reader, which is slow to start."""
    (tmp_path / "token").write_text("first")

    def read(*_):
        token = tmp_path / "token"
        return {"host": server.url, "token": token.read_text(), "namespace": "n", "files": [str(token)]}

    monkeypatch.setattr(credentials, "_run_reader", read)
    backend = make_backend({"type": "kubernetes", "kubeconfig": "unused"})
    yield backend
    backend.close()


def count(server, method, what="pods"):
    return sum(request[:2] == (method, what) for request in server.requests)


def watch_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("watch ")}


def names(backend):
    return [pilot.name for pilot in backend.observe().pilots]


def test_pods_are_listed_once_and_then_followed(server, backend):
    too_old = (410, {"message": "too old"})
    first, rest = page(pod("a", 1), **{"continue": "more"}), page(pod("b", 2))
    server.script["GET", "pods"] = [page(pod("stale", 1), **{"continue": "more"}), too_old, first, rest]
    assert names(backend) == ["a", "b"]

    # Our own pod counts at once, and the watch's older event for it changes nothing.
    server.script["POST", "pods"] = [(201, pod("new", 12))]
    backend.launch(LAUNCH)
    assert names(backend) == ["a", "b", "new"]
    server.events.put(("ADDED", pod("new", 11, phase="Failed")))
    preempted = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]
    server.events.put(("DELETED", pod("a", 13, conditions=preempted)))
    endings = wait_for(
        lambda: {p.name: p.ending.cause for p in backend.observe().pilots if p.ending}, "the ending"
    )
    assert endings == {"a": Cause.PREEMPTED}
    assert names(backend) == ["b", "new"]
    assert count(server, "GET") == 4

    server.events.put(("ERROR", {"code": 410, "message": "too old"}))
    server.script["GET", "pods"] = [page(pod("c", 14), resourceVersion="20")]
    wait_for(lambda: names(backend) == ["c"], "a fresh list")


def test_a_resource_quota_allows_for_a_renamed_backends_pods_but_not_for_another_backends(server, backend):
    status = {"hard": {"pods": "10"}, "used": {"pods": "3"}}
    server.script["GET", "resourcequotas"] = [page({"metadata": {"name": "q"}, "spec": {}, "status": status})]
    server.script["GET", "pods"] = [page(pod("a", 1), pod("b", 2, "old"), pod("c", 3, "second"))]
    backend.other_backends = frozenset({"second"})
    observation = backend.observe()
    assert [pilot.name for pilot in observation.pilots] == ["a"]
    assert [(pilot.name, pilot.group.backend) for pilot in observation.others] == [
        ("b", "old"),
        ("c", "second"),
    ]
    assert [ceiling.pilots for ceiling in observation.ceilings] == [9]


@pytest.mark.parametrize(("settings", "expected"), [({}, "local"), ({"interlink": {}}, "remote")])
def test_pods_of_a_virtual_kubelet_and_of_real_nodes_are_not_mixed(server, backend, settings, expected):
    remote = pod("remote", 2, "old")
    remote["metadata"]["annotations"] = {"slurm-job.vk.io/flags": "--time=60"}
    server.script["GET", "pods"] = [page(pod("local", 1, "old"), remote)]
    with closing(make_backend({"type": "kubernetes", "kubeconfig": "unused", **settings})) as renamed:
        assert [pilot.name for pilot in renamed.observe().others] == [expected]


def test_a_pod_that_left_the_watch_is_neither_deleted_nor_brought_back_by_a_late_reply(server, backend):
    backend.observe()
    server.events.put(("DELETED", pod("new", 12)))
    (deleted,) = wait_for(lambda: backend.observe().pilots, "its ending")
    backend.remove(deleted)
    assert count(server, "DELETE", "new") == 0  # it may only have lost its labels, and be running
    server.script["POST", "pods"] = [(201, pod("new", 11))]
    backend.launch(LAUNCH)
    assert names(backend) == []


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nX:", b"HTTP/1.1 200 OK\r\nContent-Length: 9999999\r\n\r\n"]
)
def test_a_full_cache_is_not_trusted_while_the_server_only_trickles(server, backend, start):
    backend.observe()
    backend.api.timeout = 0.3
    server.script["GET", "resourcequotas"] = [start]
    with pytest.raises(BackendError, match="did not answer in time"):
        backend.observe()


def test_close_ends_the_watches_and_a_later_observe_lists_again(server, backend):
    before = set(threading.enumerate())
    backend.observe()
    wait_for(lambda: count(server, "WATCH"), "the watch")
    watchers = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("watch")]
    backend.close()
    wait_for(lambda: not any(thread.is_alive() for thread in watchers), "the watches to end", 15)
    server.script["GET", "pods"] = [page(pod("a", 1))]
    assert (len(watchers), names(backend)) == (2, ["a"])


@pytest.mark.parametrize("call", ["observe", "remove"])
def test_a_read_that_was_under_way_at_close_starts_no_watch(server, backend, monkeypatch, call):
    read = Cache.read

    def close_and_read(cache):
        backend.close()
        return read(cache)

    before = watch_threads()
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "read", close_and_read)
        with pytest.raises(BackendError, match="was closed"):
            backend.observe() if call == "observe" else backend.remove(LAUNCH.pilot)
    assert watch_threads() <= before

    # A call that begins after `close` works, and the next `close` ends its watches.
    server.script["GET", "pods"] = [page(pod("a", 1))]
    assert names(backend) == ["a"]
    assert len(watch_threads() - before) == 2
    backend.close()
    wait_for(lambda: watch_threads() <= before, "the watches to end", 15)


def test_close_ends_a_read_that_waits_for_the_server(server, backend):
    server.script["GET", "resourcequotas"] = [b"HTTP/1.1 200 OK\r\nX:"]
    with ThreadPoolExecutor() as threads:
        observing = threads.submit(backend.observe)
        wait_for(lambda: server.requests, "the request")
        backend.close()
        assert str(observing.exception(15)) == "the backend was closed"
    assert len(server.requests) == 1


def test_a_create_outlasts_temporary_faults_and_a_lost_reply(server, backend):
    made = pod("new", 11)
    made["metadata"]["labels"] = backend.template(LAUNCH)["metadata"]["labels"]
    race = (409, {"reason": "Conflict", "message": 'Operation cannot be fulfilled on resourcequotas "q"'})
    server.script["POST", "pods"] = [(429, {}), (500, {}), race, b"", (409, {"reason": "AlreadyExists"})]
    server.script["GET", "new"] = [(200, made)]
    backend.launch(LAUNCH)
    assert count(server, "POST") == 5


@pytest.mark.parametrize(
    ("replies", "found", "expected"),
    [
        ([(429, {}, [("Retry-After", "120")])], None, NoCapacity),
        ([(500, {}), (429, {}, [("Retry-After", "120")])], None, None),
        ([(403, {"message": "exceeded quota: q"})], (404, {}), NoCapacity),
        ([(422, {"message": "invalid"})], (404, {}), Rejected),
        ([(401, {})], (401, {}), Rejected),
        ([b"", (401, {})], (401, {}), None),
        ([(409, {"reason": "AlreadyExists"})], (200, pod("new", 1)), Rejected),
    ],
)
def test_a_launch_is_called_refused_only_if_it_surely_made_no_pod(server, backend, replies, found, expected):
    attempts = len(replies)
    server.script = {("POST", "pods"): replies, ("GET", "new"): [found]}
    with pytest.raises(BackendError) as caught:
        backend.launch(LAUNCH)
    assert (type(caught.value) if isinstance(caught.value, Refusal) else None) is expected
    assert count(server, "POST") == attempts


def review(allowed):
    return 201, {"status": {"allowed": allowed}}


def running(name, node="n1", version=1, **spec):
    made = pod(name, version, phase="Running")
    made["spec"] = {"nodeName": node, "volumes": [{"name": "pilot-drain"}], **spec}
    return made


def test_the_right_to_patch_is_reviewed_now_and_then_and_after_a_refusal(server, backend, monkeypatch):
    server.script["GET", "pods"] = [page(pod("a", 1))]
    server.script["POST", REVIEWS] = [(400, {}), review(False), review(True), (400, {}), review(False)]
    assert "has not said" in backend.observe().cannot_drain
    backend.observe()
    assert count(server, "POST", REVIEWS) == 1
    with monkeypatch.context() as patch:
        patch.setattr(draining, "CHECK_EVERY", -1)
        assert "may not patch pods; apply" in backend.observe().cannot_drain
        assert [backend.observe().cannot_drain for _ in range(2)] == ["", ""]
    [pilot] = backend.observe().pilots
    server.script["PATCH", "a"] = [(403, {"message": "a webhook says no"})]
    with pytest.raises(Rejected, match="may not patch pods"):
        backend.drain(pilot, "operator")
    assert "may not patch pods" in backend.observe().cannot_drain
    server.script["POST", REVIEWS] = [review(True)]
    with pytest.raises(Rejected, match="a webhook says no"):
        backend.drain(pilot, "operator")


def test_a_request_to_drain_shows_before_the_watch_does(server, backend):
    old, asked = running("old", volumes=[]), running("a", version=11)
    for each in (old, asked):
        each["metadata"]["annotations"] = {"pilot-provisioner/drain": "outdated"}
    server.script = {("GET", "pods"): [page(running("a"), old)], ("PATCH", "a"): [(200, asked)]}
    backend.drain(backend.observe().pilots[0], "outdated")
    assert [(p.drainable, p.drain) for p in backend.observe().pilots] == [(True, "outdated"), (False, "")]


def test_an_inherited_pod_and_a_job_without_a_pod_are_not_patched(server, backend):
    job = pod("job", 2) | {"spec": {"template": {"spec": running("job")["spec"]}}}
    server.script = {("GET", "pods"): [page(running("a"))], ("GET", "jobs"): [page(job)]}
    podless, legacy = backend.observe().pilots
    assert podless.drainable
    with pytest.raises(Changed, match="no pod yet"):
        backend.drain(podless, "operator")
    for call in (backend.evict, lambda pilot: backend.drain(pilot, "operator")):
        with pytest.raises(Rejected, match="another provisioner's"):
            call(replace(legacy, inherited=True))
    assert not {"PATCH", "DELETE"} & {request[0] for request in server.requests}


@pytest.mark.parametrize(
    ("state", "pods", "policy", "exact"),
    [
        ({"spec": {"suspend": True}}, [], "Background", True),  # it waits for Kueue
        ({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, [], "Background", True),
        ({}, ["Pending"], "Background", False),
        ({}, [], "Orphan", True),  # it may have just made its pod
        ({}, ["Failed", "Running"], "Orphan", False),
    ],
)
def test_a_jobs_kueue_workload_goes_with_it_and_a_live_pod_never_does(
    server, backend, state, pods, policy, exact
):
    owned = [pod(f"pod-{number}", 3, phase=phase) for number, phase in enumerate(pods)]
    for each in owned:
        each["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "job", "uid": "job"}]
        each["metadata"]["annotations"] = {"pilot-provisioner/name": "job"}
    server.script = {("GET", "pods"): [page(*owned)], ("GET", "jobs"): [page(pod("job", 2) | state)]}
    backend.remove(backend.observe().pilots[0])
    options = server.deleted["job"]
    assert (options["propagationPolicy"], "resourceVersion" in options["preconditions"]) == (policy, exact)


def test_a_pilot_is_cordoned_only_if_its_replacement_would_go_elsewhere(server, backend, monkeypatch):
    def cordoned():
        return [pilot.name for pilot in backend.observe().pilots if pilot.cordoned]

    anywhere = running("anywhere", tolerations=[{"operator": "Exists"}])
    server.script = {
        ("GET", "pods"): [page(running("a"), running("b", "n2"), anywhere)],
        ("GET", "nodes"): [page({"metadata": {"name": "n1"}})],
        ("POST", REVIEWS): [review(True)],
    }
    assert cordoned() == ["a"]
    server.events.put(("ADDED", running("later", version=11)))  # so the node is open again
    wait_for(lambda: "later" in names(backend), "the new pod")
    assert (cordoned(), count(server, "GET", "nodes")) == (["a"], 1)
    monkeypatch.setattr(draining, "CHECK_EVERY", -1)
    server.script["GET", "nodes"] = [(400, {}), page()]
    assert (cordoned(), cordoned()) == (["a"], [])
    server.script["POST", REVIEWS] = [review(False)]
    assert (cordoned(), count(server, "GET", "nodes")) == ([], 3)


@pytest.mark.parametrize("karpenter", [True, False])
def test_a_bad_node_is_excluded_unless_that_would_stop_karpenter(server, backend, karpenter):
    server.script["GET", "karpenter.sh"] = [(200, {"kind": "APIGroup"}) if karpenter else (404, {})]
    backend.template(LAUNCH)
    assert server.requests == []
    for _ in range(2):
        affinity = backend.template(replace(LAUNCH, avoid_nodes=("n1",)))["spec"]["affinity"]["nodeAffinity"]
    [(kind, terms)] = affinity.items()
    assert (kind.startswith("preferred"), "'NotIn', 'values': ['n1']" in str(terms)) == (karpenter, True)
    assert ["node n1" in text for text in backend.observe().warnings] == [True] * karpenter
    assert count(server, "GET", "karpenter.sh") == 1


def test_check_warns_that_amd_gpus_need_another_image(backend):
    flavors = {vendor: {"gpu": f"{vendor}.com/gpu"} for vendor in ("amd", "nvidia")}
    launches = [Launch(Pilot("p", Group("site", name, Shape(1, 64, 64, 1))), PROGRAM) for name in flavors]
    with closing(make_backend({"type": "kubernetes", "kubeconfig": "unused", "flavors": flavors})) as gpus:
        found = [(each.subject, each.warning) for each in gpus.check(launches) if "ROCm" in each.problem]
    assert found == [("AMD GPUs of flavor amd", True)]


def test_a_virtual_kubelet_cannot_drain_whatever_the_rights(server, backend):
    server.script["POST", REVIEWS] = [review(True)]
    with closing(make_backend({"type": "kubernetes", "kubeconfig": "unused", "hpk": {}})) as virtual:
        assert virtual.observe().cannot_drain.startswith("HPK cannot")


@pytest.fixture
def proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return monkeypatch.setenv


def test_the_proxy_variables_apply_as_for_kubectl(proxy_variables):
    proxy_variables("HTTPS_PROXY", "http://proxy.invalid")
    proxy_variables("NO_PROXY", ".inside.invalid,10.0.0.0/8")
    hosts = ["api.invalid", "192.0.2.1", "api.inside.invalid", "10.1.2.3", "127.0.0.1", "localhost", "[::1]"]
    assert [host for host in hosts if HttpClient.proxy_for(f"https://{host}:6443")] == hosts[:2]
    assert HttpClient.proxy_for("http://api.invalid") is None


def test_the_api_server_is_reached_through_the_proxy_except_from_inside_its_cluster(
    server, backend, proxy_variables, monkeypatch, tmp_path
):
    """The scripted server is the proxy. 127.1 is loopback too, but does not look like it."""
    proxy_variables("HTTP_PROXY", server.url)
    server.url = "http://127.1:1"
    server.script["GET", "pods"] = [page(pod("a", 1))]
    assert names(backend) == ["a"]
    server.script["GET", "resourcequotas"] = [b"HTTP/1.1 200 OK\r\nX:"]
    backend.api.timeout = 0.1
    with pytest.raises(BackendError, match="through a proxy; NO_PROXY"):
        backend.observe()

    proxy_variables("KUBERNETES_SERVICE_HOST", "127.1")
    monkeypatch.setattr(credentials, "IN_CLUSTER", tmp_path)
    (tmp_path / "namespace").write_text("n")
    (tmp_path / "ca.crt").symlink_to(requests.utils.DEFAULT_CA_BUNDLE_PATH)
    assert FileCredentials(None, None, 60).access().proxy == ""


def test_a_rotated_token_is_used_at_the_next_check(server, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "CHECK_EVERY", 0)
    backend.pilot_token()
    (tmp_path / "token").write_text("second\r\n")
    backend.pilot_token()
    assert [request[3] for request in server.requests] == ["first", "second"]


def test_a_refused_token_is_read_again_at_once(server, backend, tmp_path, monkeypatch):
    backend.pilot_token()
    monkeypatch.setattr(credentials, "CHECK_EVERY", float("inf"))
    (tmp_path / "token").write_text("second")
    server.script["GET", server.requests[0][1]] = [(401, {}), page()]
    backend.pilot_token()
    assert [request[3] for request in server.requests] == ["first", "first", "second"]


def kubeconfig(folder, user):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "ours"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": user}],
    }
    (folder / "config").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    return folder / "config"


def plug_in(code):
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}}


def test_a_kubeconfig_and_the_files_that_it_names_are_read_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "CHECK_EVERY", 0)
    (tmp_path / "token").write_text("one\n", encoding="utf-8-sig", newline="\r\n")
    source = FileCredentials(kubeconfig(tmp_path, {"tokenFile": "token"}), None, 60)
    first = source.access()
    assert (first.authorization, first.namespace, source.access() is first) == ("Bearer one", "ours", True)
    (tmp_path / "token").write_text("other")
    assert source.access().authorization == "Bearer other"
    kubeconfig(tmp_path, {"token": "\ufeffpasted"})
    assert source.access().authorization == "Bearer pasted"
    status = {"token": "plugged", "expirationTimestamp": "2001-01-01T00:00:00Z"}
    reply = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    kubeconfig(tmp_path, plug_in(f"print({json.dumps(reply)!r})"))
    expired = source.access()
    assert expired.authorization == "Bearer plugged"
    assert source.access() is not expired


@pytest.mark.parametrize(
    ("content", "context", "timeout", "expected"),
    [
        (f"users: [token: {SECRET}\n: : x", None, 60, "not valid YAML, at line 2"),
        (f"users: [{{token: {SECRET}}}]\ncontexts: []", None, 60, "cannot be used"),
        ({"token": f"{SECRET}\nx"}, None, 60, "line break"),
        ({"tokenFile": "lost"}, None, 60, "lost cannot be read"),
        ({"token": SECRET}, "other", 60, "no context 'other'; set `context` to one of: c"),
        (plug_in("exit('please log in')"), None, 60, "please log in"),
        (plug_in("import signal; signal.pause()"), None, 1, "does its credential plug-in hang"),
    ],
)
def test_a_bad_kubeconfig_is_named_without_its_token(tmp_path, content, context, timeout, expected):
    path = kubeconfig(tmp_path, content)
    if isinstance(content, str):
        path.write_text(content)
    with pytest.raises(CredentialsError, match=expected) as caught:
        FileCredentials(path, context, timeout).access()
    assert SECRET not in str(caught.value)
