"""A stand-in for the Lancium Compute API, which closed in 2023. It really runs the jobs that it takes."""

import base64
import hashlib
import json
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from lab import host, recipe, slurm
from lab.lancium_rules import GPUS, LIMITS, NEEDED_TO_SUBMIT, QOS, NewFile, NewItem, NewJob, Refused, accepted

Job = dict[str, Any]
Image = Callable[[Path], list[str]]
"""Given a job's working directory, the command prefix that runs a program in the image."""

BASE = "/api/v1"
RESOURCES = {
    "gpus": [{"id": name} for name in GPUS],
    "qos": [{"id": name} for name in QOS],
    "limits": [[{"resource": name, "type": "max", "value": str(most)} for name, most in LIMITS.items()]],
}


def in_apptainer(rootfs: Path) -> Image:
    """As Lancium did: read-only, as an ordinary account, with one writable folder."""

    def prefix(folder: Path) -> list[str]:
        uid = recipe.USERS[slurm.USER]
        host.run("chown", "-R", f"{uid}:{uid}", folder)
        account = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        apptainer = [str(recipe.APPTAINER.path() / "bin/apptainer"), "exec", "--containall"]
        return [
            *slurm.sealed(folder),
            *account,
            *apptainer,
            f"--bind={folder}:/srv",
            "--pwd=/srv",
            str(rootfs),
        ]

    return prefix


class Request(NamedTuple):
    method: str
    path: str
    headers: Any
    body: bytes

    def fields(self, key: str) -> Any:
        try:
            data = json.loads(self.body or b"{}")
        except ValueError:
            raise Refused(400, ["not JSON"]) from None
        return data.get(key, data)


class Reply(NamedTuple):
    status: int
    body: object = b""
    headers: Mapping[str, str] = {}


class Lancium:
    """Use it in a `with` block. Tests may read and set every public attribute."""

    def __init__(self, folder: Path, images: Mapping[str, Image], *, start_jobs: bool = True) -> None:
        self.folder, self.images, self.start_jobs = folder, images, start_jobs
        folder.mkdir(parents=True)
        self.key = secrets.token_hex(16)
        self.key_file = host.write_secret(folder / "api.key", self.key)
        self.jobs: dict[int, Job] = {}
        self.calls: list[str] = []
        self.tokens: dict[str, float] = {}  # each access token, with its expiry
        self.token_lifetime = 3600
        self.submit_status = 202  # or 402, or 503
        self.intercept: Callable[[Request, Callable[[], Reply]], Reply | None] = lambda _, answer: answer()
        """Called for each request, to change or replace its answer. None closes the connection."""
        self._ids = iter(range(1, 10**9))
        self._lock = threading.RLock()
        self._sizes: dict[int, int] = {}
        self._items: dict[tuple[int, str], Job] = {}  # files that were declared for running jobs
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.lancium = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{BASE}"

    def __enter__(self) -> "Lancium":
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        for process in self._processes.values():
            process.kill()
            process.wait()

    def backend_settings(self, token_file: Path) -> dict[str, Any]:
        files = {"api_key_file": str(self.key_file), "token_file": str(token_file)}
        return {"type": "lancium", "url": self.url, **files}

    def working_directory(self, job: Job) -> Path:
        return self.folder / str(job["id"]) / "work"

    def start(self, job: Job) -> None:
        """Run a queued job. There is no shell, and nothing is inherited."""
        folder = self.working_directory(job)
        variables = [f"{item['variable']}={item['value']}" for item in job["environment"]]
        line = [*self.images[job["image"]](folder), "env", *variables, *job["command_line"].split()]
        with self._lock, (folder.parent / "stdout.txt").open("w") as out:
            with (folder.parent / "stderr.txt").open("w") as errors:
                self._processes[job["id"]] = subprocess.Popen(
                    line,
                    cwd=folder,
                    env={"PATH": "/usr/bin:/bin"},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=errors,
                )
            job["status"] = "running"

    def answer(self, request: Request) -> Reply:
        with self._lock:
            self.calls.append(f"{request.method} {request.path}")
            self._advance()
            try:
                return self._route(request)
            except Refused as refusal:
                return Reply(refusal.status, {"errors": refusal.errors})

    def _advance(self) -> None:
        for job in list(self.jobs.values()):
            process = self._processes.get(job["id"])
            if job["status"] == "running" and process and process.poll() is not None:
                job.update(status="finished", exit_code=process.returncode, completed_at=_now())
            elif job["status"] == "queued" and self.start_jobs:
                self.start(job)
            elif job["status"] == "delete pending" and job.pop("listed", False):
                del self.jobs[job["id"]]

    def _route(self, request: Request) -> Reply:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        call = f"{request.method} {request.path}"
        if call == "POST /access_tokens" and bearer == self.key:
            expiry = time.time() + self.token_lifetime
            claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
            token = f"e30.{claims}.{secrets.token_hex(8)}"
            self.tokens[token] = expiry
            return Reply(201, headers={"Authorization": f"Bearer {token}"})
        if self.tokens.get(bearer, 0) < time.time():
            raise Refused(401, ["not signed in"])
        if call == "GET /jobs":
            for job in self.jobs.values():
                if job["status"] == "delete pending":  # it shows in one more list
                    job["listed"] = True
            jobs = [{key: job[key] for key in ("id", "name", "status")} for job in self.jobs.values()]
            return Reply(200, {"jobs": jobs})
        if call == "POST /jobs":
            job = accepted(NewJob, request.fields("job"))
            job.update(id=next(self._ids), status="created", created_at=_now(), input_files=[])
            self.jobs[job["id"]] = job
            self.working_directory(job).mkdir(parents=True)
            return Reply(201, {"job": job})
        if (kind := call.removeprefix("GET /resources/")) in RESOURCES:
            return Reply(200, {kind: RESOURCES[kind]})
        if (match := re.fullmatch(r"/jobs/(\d+)(.*)", request.path)) and int(match[1]) in self.jobs:
            return self._job_call(self.jobs[int(match[1])], f"{request.method} {match[2]}".strip(), request)
        raise Refused(404, ["not found"])

    def _job_call(self, job: Job, call: str, request: Request) -> Reply:
        if call == "GET":
            return Reply(200, {"job": job})
        if call == "DELETE":
            if process := self._processes.get(job["id"]):
                process.kill()
            job["status"] = "delete pending"
            return Reply(202)
        if call == "POST /terminate":
            if job["status"] not in ("queued", "running"):
                raise Refused(409)
            if process := self._processes.get(job["id"]):
                process.kill()
            job.update(status="error", completed_at=_now())  # the API does not say which state follows
            return Reply(202)
        if call in ("GET /output/stdout.txt", "GET /output/stderr.txt"):
            file = self.working_directory(job).with_name(call.rpartition("/")[2])
            if job["status"] != "finished" or not file.exists():
                raise Refused(404, ["no output"])
            return _download(file.read_bytes(), request)
        if "/working_directory/" in call:
            return self._working_directory_call(job, request)
        if job["status"] != "created":
            raise Refused(409)
        return self._submit(job) if call == "POST /submit" else self._file_call(job, call, request)

    def _submit(self, job: Job) -> Reply:
        errors = {field: ["is required"] for field in NEEDED_TO_SUBMIT if not job[field]}
        if job["image"] not in self.images:
            errors["image"] = ["is not in the image store"]
        if not all(file["upload_complete"] for file in job["input_files"]):
            errors["input_files"] = ["are not all uploaded"]
        if errors:
            raise Refused(400, errors)
        if self.submit_status == 202:
            job.update(status="queued", submitted_at=_now())
            self._advance()
        return Reply(self.submit_status, {})

    def _file_call(self, job: Job, call: str, request: Request) -> Reply:
        if call == "POST /data":
            file = accepted(NewFile, request.fields("input_file"))
            file.update(id=next(self._ids), upload_complete=False)
            self._sizes[file["id"]] = file.pop("size")  # it is write-only
            job["input_files"].append(file)
            return Reply(201, {"input_file": file})
        for file in job["input_files"]:
            if call == f"DELETE /data/{file['id']}":
                job["input_files"].remove(file)
                return Reply(202)
            if call == f"PATCH /data/{file['id']}":
                return self._upload(job, file, request)
        raise Refused(404, ["not found"])

    def _working_directory_call(self, job: Job, request: Request) -> Reply:
        if job["status"] != "running":
            raise Refused(409)
        folder, name = self.working_directory(job), request.path.rpartition("/")[2]
        if request.method == "POST" and not name:
            item = accepted(NewItem, request.fields("data"))
            if (folder / item["path"]).exists() and not item["force"]:
                raise Refused(409)
            file = {"id": next(self._ids), "name": item["path"], "upload_complete": False}
            self._sizes[file["id"]], self._items[job["id"], file["name"]] = item["size"], file
            return Reply(202, {})
        if request.method == "PATCH" and (job["id"], name) in self._items:
            return self._upload(job, self._items[job["id"], name], request)
        if request.method == "GET" and (folder / name).is_file():
            return _download((folder / name).read_bytes(), request)
        raise Refused(404, ["not found"])

    def _upload(self, job: Job, file: Job, request: Request) -> Reply:
        checksum = hashlib.md5(request.body, usedforsecurity=False).hexdigest()
        for status, wrong in (
            (409, file["upload_complete"]),
            (411, "Content-Length" not in request.headers),
            (400, request.headers.get("Content-Type") != "application/octet-stream"),
            (400, request.headers.get("Upload-Offset") != "0"),  # the stand-in takes one chunk
            (412, request.headers.get("Upload-Checksum", checksum) != checksum),
        ):
            if wrong:
                raise Refused(status)
        (self.working_directory(job) / file["name"]).write_bytes(request.body)
        done = file["upload_complete"] = len(request.body) == self._sizes[file["id"]]
        return Reply(201 if done else 202, {"checksum": checksum, "upload_complete": done})


def _download(data: bytes, request: Request) -> Reply:
    tail = re.fullmatch(r"bytes=-(\d+)", request.headers.get("Range", ""))
    return Reply(206, data[-int(tail[1]) :]) if data and tail else Reply(200 if data else 204, data)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Server(ThreadingHTTPServer):
    lancium: Lancium
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path.removeprefix(BASE), self.headers, body)
        lancium = self.server.lancium
        if reply := lancium.intercept(request, lambda: lancium.answer(request)):
            data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_response(reply.status)
            for name, value in {**reply.headers, "Content-Length": str(len(data))}.items():
                self.send_header(name, value)
            with suppress(ConnectionError):  # the client has given up
                self.end_headers()
                self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def log_message(self, *_: Any) -> None:
        pass
