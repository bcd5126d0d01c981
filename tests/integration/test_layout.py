"""Project structure: import layering, the contents of the wheel, and the systemd units."""

import ast
import graphlib
import itertools
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rangegate.cli.main import COMMAND_GROUPS, rangegate

ROOT = Path(__file__).parents[2]
# Each package may import those in later layers.
LAYERS = [
    {"cli"},
    {"web", "bridges", "lab"},
    {"reporting"},
    {"daemon"},
    {"gallery"},
    {"drivers"},
    {"matcher"},
    {"common"},
]
PACKAGES = sorted(set().union(*LAYERS))


def iter_imported_names(path):
    """Yield the dotted name of every import in the file at `path`, including nested ones."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def iter_project_imports():
    """Yield (importer, imported) for each project import, as tuples of module path parts."""
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            for name in iter_imported_names(path):
                top_level, *parts = name.split(".")
                if top_level == "rangegate":
                    yield path.relative_to(ROOT).with_suffix("").parts, resolve_module(parts)


def resolve_module(parts):
    """Return the path parts of the module that defines the dotted name `parts`."""
    target = ROOT.joinpath(*parts)
    if target.is_dir():
        return (*parts, "__init__")
    return tuple(parts) if target.with_suffix(".py").exists() else resolve_module(parts[:-1])


def test_imports_follow_layer_order():
    layer_indices = {
        package: index for index, packages in enumerate(LAYERS) for package in packages
    }
    for importer, imported in iter_project_imports():
        assert (
            importer[0] == imported[0] or layer_indices[importer[0]] < layer_indices[imported[0]]
        ), importer


def test_import_graph_has_no_cycle_at_any_depth():
    """Check the modules and subpackages of each package, with a subpackage as one node."""
    graph = graphlib.TopologicalSorter()
    for importer, imported in iter_project_imports():
        depth = next(
            length for length in itertools.count(1) if importer[:length] != imported[:length]
        )
        graph.add(importer[:depth], imported[:depth])
    graph.prepare()  # raises CycleError, which lists the cycle


def test_tests_do_not_import_benchmarks():
    violations = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in (ROOT / "tests").rglob("*.py")
        for name in iter_imported_names(path)
        if name.split(".")[0] == "benchmarks"
    ]
    assert violations == []


def test_help_lists_every_command_once():
    listed_commands = [name for names in COMMAND_GROUPS.values() for name in names.split()]
    assert sorted(listed_commands) == sorted(rangegate.commands)


def test_wheel_contains_every_module_and_data_file(tmp_path):
    source = tmp_path / "source"  # a copy, because the build writes into the source tree
    for package in PACKAGES:
        shutil.copytree(
            ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {
        f"rangegate/{path.relative_to(source)}" for path in source.rglob("*") if path.is_file()
    }
    for name in "pyproject.toml", "README.md", "LICENSE", "NOTICE":
        shutil.copy(ROOT / name, source)
    build_command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "-o",
        tmp_path,
        source,
    ]
    subprocess.run(build_command, check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("rangegate/")} == expected


@pytest.mark.parametrize("service", ["console", "mqtt", "webhook"])
def test_auxiliary_unit_is_valid_and_sandboxed(tmp_path, service):
    source = ROOT / f"systemd/rangegate-{service}@.service"
    unit = shutil.copy(source, tmp_path / source.name.replace("@", "@lobby"))
    for arguments in ["verify"], ["security", "--offline=true"]:
        result = subprocess.run(
            ["systemd-analyze", *arguments, unit], capture_output=True, text=True
        )
        assert result.returncode == 0 and "rangegate" not in result.stderr, result.stderr
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", result.stdout)[1]) <= 2.0


@pytest.mark.parametrize("drop_ins", [[], ["devices.conf", "network.conf"]])
def test_daemon_unit_is_valid_and_sandboxed(tmp_path, drop_ins):
    unit = shutil.copy(ROOT / "systemd/rangegate@.service", tmp_path / "rangegate@lobby.service")
    (tmp_path / "rangegate@lobby.service.d").mkdir()
    for name in drop_ins:
        shutil.copy(ROOT / "systemd" / name, tmp_path / "rangegate@lobby.service.d")

    def analyze_unit(*arguments):
        result = subprocess.run(
            ["systemd-analyze", *arguments, unit], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "rangegate" not in result.stderr  # an ignored line is only a warning
        return result.stdout

    analyze_unit("verify")
    report = analyze_unit("security", "--offline=true")
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0
    assert ("char-video4linux" in report) == bool(drop_ins)
    assert re.search(r"MemoryDenyWriteExecute=.*may create", report)  # the JIT needs it
    assert re.search(r"@resources.*sched_setscheduler is allowed", report)  # or ZeroMQ aborts
