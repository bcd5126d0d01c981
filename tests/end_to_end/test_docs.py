"""The manual's commands and examples, run as they are written."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click
import pytest

from rangegate.cli.main import rangegate as cli
from rangegate.daemon.config import load_config
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from tests.support.ports import find_free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def read_commands(page):
    """Return the `rangegate` commands on `page`. Other shell lines need root and systemd."""
    lines = "".join(read_code_blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("rangegate ")]


@pytest.fixture
def run_shell(tmp_path_factory, monkeypatch, models):
    """A function that runs shell lines in a temporary directory, remapping paths and ports."""
    working_directory = tmp_path_factory.mktemp("m")
    (working_directory / "rangegate").write_text(
        f'#!/bin/sh\nexec {sys.executable} -m rangegate.cli "$@"'
    )
    (working_directory / "rangegate").chmod(0o755)
    monkeypatch.setenv("PATH", f"{working_directory}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_DATA_HOME", str(working_directory / "data"))
    monkeypatch.setenv("RANGEGATE_ROOT", str(working_directory))
    monkeypatch.delenv("RANGEGATE_MODELS")
    monkeypatch.delenv("RANGEGATE_STATE", raising=False)
    ports = {port: str(find_free_port()) for port in ("5555", "5556", "5557", "9464")}

    def run_lines(lines):
        script = "\n".join([*map(localize_text, lines), "wait"])
        # The tests stay offline, so the embedding model comes from a file.
        script = script.replace(
            "models fetch", f"models fetch --from {models / EmbeddingModel.filename}"
        )
        process = subprocess.run(
            ["bash", "-e", "-c", script],
            cwd=working_directory,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def localize_text(text):
        text = re.sub(r"(?<=[ \"/])/(?=mnt|srv|root|run)", f"{working_directory}/", text)
        text = re.sub(r"lobby\.example|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub("|".join(ports), lambda port: ports[port[0]], text)

    run_lines.directory, run_lines.localize_text = working_directory, localize_text
    return run_lines


def copy_scans(source, target):
    shutil.copytree(source, target)
    shutil.copy(source.parents[1] / "camera.json", target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_settings_and_options_are_valid(page, tmp_path):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked_path.read_text().lower())
            assert anchor in [
                re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
            ], anchor
    for settings in read_code_blocks(page, "toml"):
        if not settings.startswith("[project]"):
            (tmp_path / "settings.toml").write_text(settings)
            load_config(tmp_path / "settings.toml")
    for line in read_commands(page):
        command, arguments = cli, shlex.split(line, comments=True)[1:]
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        known_options = {
            name for option in command.params for name in option.opts + option.secondary_opts
        }
        assert {word for word in arguments if word.startswith("-")} <= known_options, line


def test_every_command_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in cli.commands if not re.search(f"(rangegate |`){name}", manual)] == []


def test_code_tour_matches_source():
    def parse_functions(code):
        nodes = ast.walk(ast.parse(code))
        definitions = (ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef))
        return {" ".join(text.split()) for text in definitions}  # a method's docstring is indented

    files = (
        file
        for package in ("matcher", "daemon", "gallery")
        for file in ROOT.glob(f"{package}/**/*.py")
    )
    documented = parse_functions(
        "".join(read_code_blocks("docs/development/code-tour.md", "python"))
    )
    assert documented and documented <= set().union(
        *(parse_functions(file.read_text()) for file in files)
    )


def test_readme_commands(run_shell):
    output = run_shell(read_commands("README.md"))
    assert re.search(r"ACCEPT  p0000 .* replay ", output)
    assert "removed p0000" in output


def test_evaluation_and_simulator_examples(run_shell):
    assert "Rank-1" in run_shell(read_commands("docs/guides/evaluation-and-calibration.md"))
    assert (run_shell.directory / "report.html").exists()
    [example] = read_code_blocks("docs/development/simulator.md", "python")
    exec(example, names := {})
    assert names["taken"].scan.valid.any()


def test_inspection_and_mesh_enrollment_examples(run_shell):
    run_shell(read_commands("docs/guides/inspecting-scans.md"))
    assert (run_shell.directory / "sheet.png").exists()
    [line] = read_commands("docs/reference/scan-formats.md")
    assert "enrolled ada" in run_shell([line.replace("ada-head.obj", "model.ply")])


def test_people_and_audit_examples(run_shell, dataset, monkeypatch):
    copy_scans(dataset / "enroll/p0000", run_shell.directory / "scans/ada")
    copy_scans(dataset / "enroll/p0001", run_shell.directory / "scans/李明")
    run_shell(read_commands("docs/guides/managing-people.md"))
    (run_shell.directory / "roster.csv").write_text(
        read_code_blocks("docs/guides/managing-people.md", "csv")[0]
    )
    assert "45679" in run_shell(["rangegate roster import roster.csv", "rangegate people"])

    monkeypatch.chdir(run_shell.directory)
    exec(read_code_blocks("docs/guides/managing-people.md", "python")[0], {})
    with Store(run_shell.directory / "gallery") as store:
        changes = [
            (record.kind, json.loads(record.detail)["by"]) for record in store.audit.iter_records()
        ]
    assert changes == [("enroll", "olga"), ("rules", "olga"), ("remove", "olga")]

    (run_shell.directory / "mnt/safe").mkdir(parents=True)
    *local_commands, restore_command = read_commands("docs/guides/audit-and-backup.md")
    run_shell(["ln -s mnt/safe/lobby.backup .", "cp data/rangegate/key lobby.key", *local_commands])
    assert "李明" in run_shell(["rm -r data", restore_command, "rangegate people"])


def test_installation_control_and_metrics_examples(run_shell, exit_stack, dataset):
    copy_scans(dataset / "enroll/p0000", run_shell.directory / "root/scans/ada")
    for directory in "etc/rangegate", "srv/scans/lobby":
        (run_shell.directory / directory).mkdir(parents=True)
    # `setup` needs systemd, so `make test-system` runs it. These are the settings that it writes.
    settings = [
        read_code_blocks(f"docs/guides/{page}.md", "toml")[0]
        for page in ("scanners", "controlling-a-daemon", "monitoring-and-faults")
    ]
    settings = run_shell.localize_text("".join(settings))
    (run_shell.directory / "etc/rangegate/lobby.toml").write_text(settings)
    run_shell(
        line
        for line in read_commands("docs/guides/installation.md")
        if not re.search(" watch | setup ", line)
    )
    daemon = subprocess.Popen(["rangegate", "run", "--checkpoint", "lobby"], stderr=subprocess.PIPE)
    exit_stack.callback(exit_stack.enter_context(daemon).kill)
    assert any(b'"ready"' in line for line in daemon.stderr)

    # `enroll-live` needs a subject at the scanner, so test_control.py covers it.
    lines = [
        line
        for line in read_commands("docs/guides/controlling-a-daemon.md")
        if "enroll-live" not in line
    ]
    shutil.copy(dataset / "camera.json", run_shell.directory / "srv/scans")
    copy_command = "sleep 1; cp root/scans/ada/view0.* srv/scans/lobby; wait"
    lines = [f"{line} --count 1 & {copy_command}" if " watch " in line else line for line in lines]
    assert "ACCEPT  ada" in run_shell(line.replace("cardreader", "nobody") for line in lines)
    exec(
        run_shell.localize_text(
            read_code_blocks("docs/reference/control-protocol.md", "python")[0]
        ),
        {},
    )

    address = re.search(r'listen = "(.*)"', settings)[1]
    metrics = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
    assert re.search(r'decisions_total{.*reason="match",result="accept".*} 1.0', metrics)
    for name in re.findall(
        r"`(rangegate_\w+)` \|", (ROOT / "docs/guides/monitoring-and-faults.md").read_text()
    ):
        assert re.search(rf'{name}(_count)?{{checkpoint="lobby",.*}} 1\.\d', metrics), name
    assert "ada" not in metrics
    with Store(run_shell.directory / "var/lib/rangegate/lobby") as store:
        assert [client.name for client in store.clients.list_clients()] == ["reader"]
