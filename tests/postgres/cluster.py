"""A scratch PostgreSQL server on loopback, for the tests and the benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

URL_VARIABLE = "TEST_POSTGRES_URL"


class NoPostgresError(Exception):
    """This machine has no PostgreSQL server to start."""


def find_programs():
    """Give the directory of `initdb` and `pg_ctl`. Debian keeps it off the path."""
    if chosen := os.environ.get("POSTGRES_PROGRAMS"):
        return Path(chosen)
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb = max(debian, key=lambda path: float(path.parts[-3]), default=shutil.which("initdb"))
    if initdb is None:
        raise NoPostgresError(f"PostgreSQL is not installed, and {URL_VARIABLE} is not set")
    return Path(initdb).resolve().parent


class Cluster:
    """A server with a port, a password and a directory of its own. Use it in a `with` block.

    With `fsync=False`, it survives its own crash but not the machine's.
    """

    def __init__(self, *, fsync=True):
        self._programs = find_programs()
        self._fsync = fsync
        self.password = secrets.token_hex(12)

    @property
    def url(self):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="session-history-postgres-"))
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            if (self._directory / "data/postmaster.pid").exists():
                self.stop()
        finally:
            shutil.rmtree(self._directory)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self):
        """Stop as a crash would: no connection is told, and the next start replays the WAL."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _create(self):
        if os.geteuid() == 0:
            shutil.chown(self._directory, "postgres")
        (self._directory / "password").write_text(self.password)
        # SCRAM is slow by design, and the tests connect thousands of times.
        access = ["--username=tester", "--pwfile=password", "--auth=md5"]
        self._run("initdb", *access, "--no-sync", "--no-locale", "--encoding=UTF8")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        with (self._directory / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                f"unix_socket_directories = ''\nfsync = {self._fsync}\n"
            )

    def _run(self, program, *arguments):
        # The server refuses to run as root.
        user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
        run = subprocess.run(
            [self._programs / program, "--pgdata=data", *arguments],
            cwd=self._directory,
            env={"LC_ALL": "C", "PATH": os.defpath},
            capture_output=True,
            text=True,
            **user,
        )
        if run.returncode:
            log = self._directory / "log"
            raise RuntimeError(f"{program}: {run.stderr}{log.read_text() if log.exists() else ''}")


@contextmanager
def server_url(*, fsync=True):
    """Give the URL in the environment, or else that of a new scratch cluster."""
    if url := os.environ.get(URL_VARIABLE):
        yield url
    else:
        with Cluster(fsync=fsync) as cluster:
            yield cluster.url


def with_parameters(url, **parameters):
    query = "&".join(f"{name}={value}" for name, value in parameters.items())
    return f"{url}{'&' if urlsplit(url).query else '?'}{query}"


@contextmanager
def scratch_schema(url):
    """Give the URL of a store that does not exist yet, and drop it afterwards."""
    schema = f"scratch_{secrets.token_hex(8)}"
    try:
        yield with_parameters(url, schema=schema)
    finally:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
