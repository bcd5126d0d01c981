"""A checkpoint with the systemd unit's directory layout, under a temporary root."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from click.testing import CliRunner
from numba.core.caching import UserProvidedCacheLocator

from rangegate.cli.context import CommandContext
from rangegate.cli.main import rangegate as cli
from rangegate.common import privileges
from rangegate.common.errors import SetupError
from rangegate.drivers.formats import text_parsing
from rangegate.gallery.sqlite.store import create_store
from tests.support.cli import run_cli
from tests.support.daemon_process import STDIN_PLUGIN_DIRECTORY

ROOT = Path(__file__).parents[2]
RUNTIME_PACKAGES = (
    "bridges",
    "cli",
    "common",
    "daemon",
    "drivers",
    "gallery",
    "matcher",
    "reporting",
)
KERNEL_PACKAGES = (
    "drivers/formats",
    "drivers/rendering",
    "matcher",
    "matcher/comparators",
    "matcher/detection",
    "matcher/geometry",
    "matcher/search",
    "matcher/templates",
)
IS_ROOT = os.geteuid() == 0
NOBODY = pwd.getpwnam("nobody")
SERVICE_IDENTITY = (
    {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []} if IS_ROOT else {}
)
SUBSCRIBER_IDENTITY = SERVICE_IDENTITY | {"user": NOBODY.pw_uid - 1} if IS_ROOT else {}
needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs a second user")


@pytest.fixture
def system_root(monkeypatch):
    with TemporaryDirectory() as temp_directory:  # other users cannot read pytest's tmp_path
        root = Path(temp_directory)
        root.chmod(0o755)
        (root / "etc/rangegate").mkdir(parents=True)
        (root / "etc/rangegate/lobby.toml").write_text("")
        monkeypatch.setenv("RANGEGATE_ROOT", temp_directory)
        monkeypatch.setattr(privileges, "SERVICE_USER", "nobody")
        for name in "RANGEGATE_STATE", "STATE_DIRECTORY", "CREDENTIALS_DIRECTORY":
            monkeypatch.delenv(name, raising=False)
        yield root


def invoke_cli(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


def create_gallery(name="lobby", state_directory=None):
    (context := CommandContext(name, state_directory, None)).create_gallery()
    with context.open_store() as store:
        return {path.name: path.stat().st_uid for path in store.state_directory.iterdir()}


@pytest.mark.parametrize(
    "command", ["people", "remove ada", "enroll ada a.abs", "status", "doctor", "restore {file}"]
)
@pytest.mark.parametrize("variable", ["RANGEGATE_STATE", "STATE_DIRECTORY"])
def test_command_without_gallery_option_is_refused(system_root, monkeypatch, command, variable):
    create_store(system_root / "stale")
    monkeypatch.setenv(variable, str(system_root / "stale"))
    error = invoke_cli(*command.format(file=__file__).split()).exception
    assert isinstance(error, SetupError)
    assert "--checkpoint lobby" in str(error)


def test_checkpoint_state_and_credentials_resolve_same_key(system_root, monkeypatch):
    state_directory, key_path = (
        system_root / "var/lib/rangegate/lobby",
        system_root / "etc/rangegate/lobby.key",
    )
    key_path.write_bytes(os.urandom(32))
    assert "key" not in create_gallery()
    assert invoke_cli("people", "--checkpoint", "lobby").exit_code == 0
    assert invoke_cli("people", "--state", state_directory).exit_code == 0
    key_path.rename(system_root / "key")
    monkeypatch.setenv("STATE_DIRECTORY", str(state_directory))
    assert "missing" in str(invoke_cli("people").exception)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(system_root))
    assert invoke_cli("people").exit_code == 0


def test_state_directory_key_is_used_without_credential(system_root, monkeypatch):
    assert "key" in create_gallery()
    unit_text = (ROOT / "systemd/rangegate@.service").read_text()
    (system_root / "key").write_text(unit_text.split("SetCredential=key:")[1].split()[0])
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(system_root))
    assert invoke_cli("people", "--checkpoint", "lobby").exit_code == 0


@pytest.mark.parametrize(("name", "cause"), [("loby", "installed: lobby"), ("../x", "letters")])
def test_unknown_checkpoint_is_not_created(system_root, name, cause):
    assert cause in str(invoke_cli("enroll", "ada", "a.abs", "--checkpoint", name).exception)
    assert not (system_root / "var").exists()


@pytest.mark.parametrize(("text", "name"), [("", "lobby"), ("checkpoint = 'default'", "default")])
def test_checkpoint_name_defaults_to_instance_name(system_root, text, name):
    (system_root / "etc/rangegate/lobby.toml").write_text(text)
    assert CommandContext("lobby", None, None).config.checkpoint == name


@needs_root
def test_root_creates_files_as_service_user(system_root):
    owners = create_gallery()  # read while the store is open, as after a SIGKILL
    assert owners.keys() >= {"key", "gallery.db", "gallery.db-wal"}
    assert set(owners.values()) == {NOBODY.pw_uid}
    assert set(create_gallery(None, system_root / "var/lib/rangegate/lobby/new").values()) == {
        NOBODY.pw_uid
    }
    assert os.geteuid() == os.getegid() == 0


@needs_root
def test_root_restores_as_service_user(system_root, enrolled_state, tmp_path):
    assert invoke_cli("backup", tmp_path / "backup", "--state", enrolled_state).exit_code == 0
    shutil.copy(enrolled_state / "key", system_root / "etc/rangegate/lobby.key")
    assert invoke_cli("restore", tmp_path / "backup", "--checkpoint", "lobby").exit_code == 0
    state_directory = system_root / "var/lib/rangegate/lobby"
    assert {path.stat().st_uid for path in (state_directory, *state_directory.iterdir())} == {
        NOBODY.pw_uid
    }
    assert "p0000" in invoke_cli("people", "--checkpoint", "lobby").stdout


@needs_root
@pytest.mark.parametrize(("owner", "is_cache_used"), [(0, True), (NOBODY.pw_uid, False)])
def test_root_ignores_kernel_cache_of_service_user(system_root, monkeypatch, owner, is_cache_used):
    (system_root / "cache/lobby").mkdir(parents=True)
    os.chown(system_root / "cache", owner, 0)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(system_root / "cache/lobby"))
    invoke_cli("people", "--checkpoint", "lobby")
    assert ("NUMBA_CACHE_DIR" in os.environ) == is_cache_used


def run_doctor(*arguments):
    result = invoke_cli("doctor", "--checkpoint", "lobby", "--json", *arguments)
    findings = [json.loads(line) for line in result.stdout.splitlines()]
    assert all(finding["remedy"] for finding in findings if finding["level"] != "ok")
    return result.exit_code, {
        finding["check"]: finding for finding in findings if finding["level"] == "problem"
    }


def test_doctor_reports_faults_with_working_remedies(system_root, dataset):
    config, key_path = (
        system_root / "etc/rangegate/lobby.toml",
        system_root / "var/lib/rangegate/lobby/key",
    )
    options = f"{{folder = '{dataset}', delays = false}}"
    config.write_text(f"scanner = {{driver = 'replay', options = {options}}}")
    create_gallery()
    key_path.chmod(0o644)
    status, problems = run_doctor()
    assert (status, list(problems)) == (1, ["permissions"])
    subprocess.run(problems["permissions"]["remedy"], shell=True, check=True)
    assert run_doctor() == (0, {})
    key_path.write_bytes(bytes(32))
    config.write_text("colour = 1")
    status, problems = run_doctor()
    assert status == 2
    assert "colour" in problems["config"]["found"]
    assert "wrong key" in problems["key"]["found"]


def test_doctor_times_out_on_hung_driver_and_skips_locked_scanner(system_root, dataset):
    options = f"{{folder = '{dataset}', mode = 'fine'}}"  # 4.5 s a scan
    (system_root / "etc/rangegate/lobby.toml").write_text(
        f"scanner = {{driver = 'replay', options = {options}}}"
    )
    assert "no frame within" in run_doctor("--wait", 0.2)[1]["scanner"]["found"]
    (context := CommandContext("lobby", None, None)).create_gallery()
    with context.open_store() as store, store.acquire_instance_lock():
        assert "a daemon holds" in run_doctor("--wait", 0.2)[1]["scanner"]["found"]


def make_accessible(directory, copy_path):
    """Return `directory`, or a copy at `copy_path` if other users cannot access it."""
    directory = Path(directory).resolve()
    if not IS_ROOT or all(path.stat().st_mode & 0o001 for path in (directory, *directory.parents)):
        return directory
    copy_function = (
        os.link if directory.stat().st_dev == copy_path.parent.stat().st_dev else shutil.copy2
    )
    ignore = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    return shutil.copytree(directory, copy_path, ignore=ignore, copy_function=copy_function)


@pytest.fixture
def read_only_install(system_root, enrolled_state):
    """The command and its environment. Enrolling has warmed the cache that is copied."""
    text_parsing.parse_decimals(b"0", 1)
    install_directory, cache = system_root / "opt/rangegate", system_root / "cache"
    ignore = shutil.ignore_patterns("__pycache__")
    for package in RUNTIME_PACKAGES:
        shutil.copytree(ROOT / package, install_directory / package, ignore=ignore)
    source_root = Path(text_parsing.__file__).parents[2]
    for package in KERNEL_PACKAGES:
        cache_subpath = UserProvidedCacheLocator.get_suitable_cache_subpath(
            str(install_directory / package / "a.py")
        )
        (cache / cache_subpath).mkdir(parents=True)
        for kernel in (source_root / package).glob("__pycache__/*.nb[ic]"):
            shutil.copy(kernel, cache / cache_subpath)
    subprocess.run(["chmod", "-R", "a+rX,a-w", install_directory], check=True)
    if IS_ROOT:
        subprocess.run(["chown", "-R", "nobody", cache], check=True)
    python_home = make_accessible(sys.base_prefix, system_root / "python")
    libraries = make_accessible(sysconfig.get_path("purelib"), system_root / "libraries")
    python = python_home / Path(sys.executable).resolve().relative_to(
        Path(sys.base_prefix).resolve()
    )
    return [python, "-m", "rangegate.cli"], {
        "PYTHONHOME": str(python_home),
        "LD_LIBRARY_PATH": str(python_home / "lib"),
        "PYTHONPATH": f"{install_directory.parent}:{libraries}:{system_root / 'plugin'}",
        "NUMBA_CACHE_DIR": str(cache),
        "RANGEGATE_ROOT": str(system_root),
    }


def test_service_runs_unprivileged(system_root, read_only_install, accepted_probes, exit_stack):
    command, environment = read_only_install
    scan, person = accepted_probes[0]
    dataset = Path(scan).parents[2]
    shutil.copytree(STDIN_PLUGIN_DIRECTORY, system_root / "plugin")
    probe = shutil.copytree(Path(scan).parent, system_root / "probe") / Path(scan).name
    shutil.copy(dataset / "camera.json", system_root)
    (system_root / "etc/rangegate/lobby.toml").write_text("scanner.driver = 'stdin'")
    (system_root / "etc/rangegate/lobby.key").write_bytes(os.urandom(32))
    (system_root / "etc/rangegate/lobby.key").chmod(0o600)
    create_gallery()
    run_cli("enroll", person, dataset / "enroll" / person, "--checkpoint", "lobby")

    # Create the directories, credential and socket that systemd provides.
    (system_root / "run/rangegate/lobby").mkdir(parents=True, exist_ok=True)
    (system_root / "credentials").mkdir()
    shutil.copy(system_root / "etc/rangegate/lobby.key", system_root / "credentials/key")
    notify_socket = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify_socket.bind(str(system_root / "notify"))
    notify_socket.settimeout(300)
    for path in ("notify", "credentials/key") if IS_ROOT else ():
        shutil.chown(system_root / path, "nobody")
    unit_environment = {
        "CREDENTIALS_DIRECTORY": str(system_root / "credentials"),
        "NOTIFY_SOCKET": str(system_root / "notify"),
        "WATCHDOG_USEC": "1000000",
    }

    def start_command(*arguments, env=environment, **options):
        process = subprocess.Popen(
            [*command, *arguments, "--checkpoint", "lobby"], env=env, cwd="/", text=True, **options
        )
        exit_stack.enter_context(process)
        exit_stack.callback(process.kill)
        return process

    def expect_notification(expected):
        assert any(expected in notify_socket.recv(4096) for _ in range(100))

    pipe = subprocess.PIPE
    daemon = start_command(
        "run", env=environment | unit_environment, stdin=pipe, umask=0o077, **SERVICE_IDENTITY
    )
    expect_notification(b"READY=1")
    notify_socket.settimeout(20)
    expect_notification(b"WATCHDOG=1")
    daemon.send_signal(signal.SIGHUP)
    expect_notification(b"READY=1")

    watch = start_command(
        "watch", "--json", "--count", "1", stdout=pipe, stderr=pipe, **SUBSCRIBER_IDENTITY
    )
    assert "ready" in watch.stderr.readline(), watch.stderr.read()
    print(json.dumps([str(probe), 0, "alone"]), file=daemon.stdin, flush=True)
    event = json.loads(watch.communicate(timeout=20)[0])
    assert (event["person"], event["checkpoint"]) == (person, "lobby")
    assert start_command("status", **SUBSCRIBER_IDENTITY).wait() == 0
    assert run_doctor() == (0, {})
    if IS_ROOT:
        assert start_command("people", **SUBSCRIBER_IDENTITY).wait() == 2

    daemon.terminate()
    expect_notification(b"STOPPING=1")
    assert daemon.wait(10) == 0
