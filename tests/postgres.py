"""A real PostgreSQL server from Debian (`make programs`), on loopback. It needs root.

A test file imports both fixtures, and gives the service `postgres.settings()` as keys of [service].
"""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from benchmarks import processes
from lab.host import wait_for
from provisioner.ledger.database import Database

PASSWORD = "s3cret p@ss:wörd/'\\%"


class Server:
    def __init__(self, folder):
        if not (versions := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
            pytest.fail("PostgreSQL is not installed; run `make programs`")
        self._programs, self.folder, self._names = versions[-1].parent, folder, itertools.count()
        self.account = pwd.getpwnam("postgres")
        self.password_file = folder / "password"
        self.password_file.write_text(PASSWORD + "\n", encoding="utf-8")
        os.chown(folder, self.account.pw_uid, self.account.pw_gid)
        options = [
            "--no-sync",
            "--encoding=UTF8",
            "--no-locale",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
        ]
        assert self._spawn("initdb", *options).wait() == 0, (folder / "log").read_text()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.start()
        with self.connect() as admin:
            admin.execute(psycopg.sql.SQL("CREATE ROLE keeper LOGIN PASSWORD {}").format(PASSWORD))

    def _spawn(self, program, *arguments):
        ids = [f"--reuid={self.account.pw_uid}", f"--regid={self.account.pw_gid}", "--clear-groups"]
        command = ["setpriv", *ids, "--pdeathsig=QUIT", self._programs / program, "-D", "data", *arguments]
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        options = [
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            self.folder,
            "-F",
            "-c",
            "shared_buffers=16MB",
        ]
        self._process = self._spawn("postgres", *options)

        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with suppress(psycopg.OperationalError), self.connect():
                return True
            return False

        wait_for(answers, "PostgreSQL to start")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextmanager
    def frozen(self):
        """The kernel still takes connections and data, but nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        family = [self._process.pid, *processes.children(self._process.pid)]
        try:
            _signal_all(family, signal.SIGSTOP)
            yield
        finally:
            _signal_all(family, signal.SIGCONT)

    def connect(self, name="postgres"):
        """As the superuser."""
        return psycopg.connect(
            host=str(self.folder), port=self.port, user="postgres", dbname=name, autocommit=True
        )

    def new_database(self, options="OWNER keeper"):
        name = f"ledger{next(self._names)}"
        with self.connect() as admin:
            admin.execute(f"CREATE DATABASE {name} {options}")
        return Postgres(self, name)


class Postgres:
    """One empty database."""

    def __init__(self, server, name):
        self.server, self.name = server, name
        self.database = Database(f"postgresql://keeper@127.0.0.1:{server.port}/{name}", server.password_file)

    def settings(self):
        return {"database": self.database.where, "database_password_file": str(self.database.password_file)}

    def connect(self):
        return self.server.connect(self.name)


def _signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture(scope="module")
def postgres_server():
    folder = Path(tempfile.mkdtemp(prefix="postgres-"))  # the server's user cannot enter pytest's folders
    try:
        server = Server(folder)
        yield server
        server.stop()
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.new_database()
