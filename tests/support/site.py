"""A multi-door site: a PostgreSQL server and a daemon for each door."""

from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.daemon_process import DaemonProcess
from tests.support.postgres_cluster import PostgresCluster
from tests.support.waiting import wait_until

DOORS = ("lobby", "vault", "yard")


class Site:
    """Each door's state directory is the subdirectory of `directory` with the door's name."""

    def __init__(self, exit_stack, directory):
        self.cluster = exit_stack.enter_context(PostgresCluster())
        self.directory = directory
        self.admin_path = directory / "site.admin"
        self.daemons = {}
        self.logs = []
        self.server_setting = f"server.url = '{self.cluster.url}'\n"
        self._exit_stack = exit_stack
        (directory / "site.toml").write_text(self.server_setting)

    def run_as_admin(self, *arguments, **options):
        """Run a command as on an administrator's workstation, which has no state directory."""
        config = "--config", self.directory / "site.toml", "--state", self.directory / "nowhere"
        return run_cli(*arguments, *config, "--admin", self.admin_path, **options)

    def run_at_door(self, door, *arguments, admin=True, **options):
        """Run a command on the state of `door`, with the administrator's credential if `admin`."""
        config = "--config", self.directory / door / "door.toml", "--state", self.directory / door
        credential = ("--admin", self.admin_path) if admin else ()
        return run_cli(*arguments, *config, *credential, **options)

    def open_server(self):
        return Server(self.cluster.url, Credential.read_file(self.admin_path))

    def open_store(self, door):
        return Store(self.directory / door)

    def configure_door(self, door, settings=""):
        (self.directory / door).mkdir(exist_ok=True)
        (self.directory / door / "door.toml").write_text(
            f"checkpoint = '{door}'\nscanner.driver = 'stdin'\nevents.expiry_s = 10\n"
            f"throttle.failures = 1000\n{self.server_setting}{settings}"
        )

    def start_doors(self, *doors):
        for door in doors:
            state_directory = self.directory / door
            self.daemons[door] = DaemonProcess.start_live(
                self._exit_stack, state_directory, state_directory / "door.toml"
            )
        for door in doors:
            next(self.daemons[door].iter_events())

    def stop_door(self, door):
        self.daemons[door].process.terminate()
        assert self.daemons[door].process.wait(10) == 0
        self.logs.append((self.directory / door / "log").read_text())

    def get_problem(self, door):
        return self.daemons[door].control.status().problem or ""

    def present_scan(self, scan_path, doors=DOORS):
        """Return the accepted name or the reject reason at each of `doors`."""
        events = [self.daemons[door].present_scan(scan_path) for door in doors]
        return [event["person"] or event["reason"] for event in events]

    def wait_for_sync(self, timeout_s, doors=DOORS):
        """Wait until each of `doors` has replicated the server's current revision."""
        with self.open_server() as server:
            revision = server.database.read_counters().revision
        for door in doors:
            with self.open_store(door) as store:
                wait_until(
                    lambda store=store: store.replica.get_sync_position().revision == revision,
                    timeout_s,
                )
