"""A temporary PostgreSQL server on loopback, for the tests and the benchmarks."""

import os
import pwd
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from rangegate.gallery.postgres.credential import Credential
from tests.support.ports import find_free_port

ADMIN_USER = "rangegate_admin"
ADMIN_PASSWORD = "the administrator's password"
ADMIN_CREDENTIAL = Credential(ADMIN_USER, ADMIN_PASSWORD, bytes(range(32)))


class PostgresCluster(ExitStack):
    """`url` is an empty database owned by `ADMIN_USER`. TCP connections need a password."""

    def __init__(self, standby_of=None):
        super().__init__()
        self._bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
        self.directory = Path(self.enter_context(TemporaryDirectory(prefix="rangegate-")))
        self._process_options = {"cwd": self.directory}
        if os.geteuid() == 0:  # PostgreSQL will not run as root
            owner = pwd.getpwnam("postgres")
            self._process_options |= {
                "user": owner.pw_uid,
                "group": owner.pw_gid,
                "extra_groups": [],
            }
        self.chown_to_server_user(self.directory)
        self.port = find_free_port()
        self.url = f"postgresql://127.0.0.1:{self.port}/rangegate"
        self.data_directory = self.directory / "data"
        self.log_path = self.directory / "log"
        self._process = None
        self.callback(self.kill)
        if standby_of:
            standby_of.run_client(
                "pg_basebackup", "-R", "--no-sync", "-c", "fast", "-D", self.data_directory
            )
            self.start()
            return
        options = "--no-sync -U postgres -E UTF8 --locale C --auth-local trust"
        initdb = [self._bin_directory / "initdb", *options.split(), "--auth-host", "scram-sha-256"]
        subprocess.run(
            [*initdb, self.data_directory],
            check=True,
            stdout=subprocess.DEVNULL,
            **self._process_options,
        )
        self.start()
        with self.connect_as_superuser("postgres") as server:
            password = ADMIN_PASSWORD.replace("'", "''")
            server.execute(f"CREATE ROLE {ADMIN_USER} LOGIN CREATEROLE PASSWORD '{password}'")
            server.execute(f"CREATE DATABASE rangegate OWNER {ADMIN_USER}")

    def run_client(self, program, *arguments, **options):
        """Run the PostgreSQL client `program` as the superuser, and return its output."""
        connection_options = "-h", self.directory, "-p", str(self.port), "-U", "postgres"
        command = [self._bin_directory / program, *connection_options, *arguments]
        return subprocess.check_output(command, text=True, **self._process_options, **options)

    def drop_schema(self):
        with self.connect_as_superuser() as superuser:
            superuser.execute("DROP SCHEMA IF EXISTS rangegate CASCADE")

    def dump_database(self):
        return self.run_client("pg_dump", "--no-owner", "rangegate")

    def restore_dump(self, dump):
        """Replace the database's contents with `dump`, in one transaction."""
        script = f"""
            SET client_min_messages = error; DROP SCHEMA IF EXISTS rangegate CASCADE;
            SET ROLE {ADMIN_USER};
        """
        self.run_client(
            "psql", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", "rangegate", input=script + dump
        )

    @contextmanager
    def start_pooler(self, credentials):
        """Run PgBouncer in transaction pooling mode for `credentials`, and yield its URL."""
        port = find_free_port()
        users_path = self.directory / "users"
        config_path = self.directory / "pooler.ini"
        users_path.write_text(
            "".join(f'"{credential.user}" "{credential.password}"\n' for credential in credentials)
        )
        config_path.write_text(
            f"[databases]\nrangegate = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users_path}\npool_mode = transaction\n"
            "server_reset_query_always = 1\n"
        )
        command = ["/usr/sbin/pgbouncer", config_path]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, **self._process_options
        ) as pooler:
            try:
                next(line for line in pooler.stderr if "process up" in line)
                yield f"postgresql://127.0.0.1:{port}/rangegate"
            finally:
                pooler.kill()

    def chown_to_server_user(self, path):
        os.chown(
            path, self._process_options.get("user", -1), self._process_options.get("group", -1)
        )

    def start(self):
        command = [
            self._bin_directory / "postgres",
            "-D",
            self.data_directory,
            "-k",
            self.directory,
        ]
        command += ["-h", "127.0.0.1", "-p", str(self.port)]
        with self.log_path.open("a") as log:
            self._process = subprocess.Popen(
                command, stderr=log, process_group=0, **self._process_options
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return self.connect_as_superuser("postgres").close()
            time.sleep(0.05)
        raise RuntimeError(self.log_path.read_text())

    def send_signal(self, signal_number):
        """Signal the server and each of its children, which have their own process groups."""
        pid = self._process.pid
        os.kill(pid, signal.SIGSTOP)
        children = [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]
        for target_pid in *children, pid:
            with suppress(ProcessLookupError):
                os.kill(target_pid, signal_number)

    def kill(self):
        if self._process and self._process.poll() is None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()
            time.sleep(0.1)  # lets its children detach from the shared memory

    def connect_as_superuser(self, database="rangegate"):
        connection_options = {"host": str(self.directory), "port": self.port, "dbname": database}
        options = "-c search_path=rangegate"
        return psycopg.connect(
            **connection_options, user="postgres", options=options, autocommit=True
        )
