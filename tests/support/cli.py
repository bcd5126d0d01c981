"""Runs the `rangegate` command in a subprocess."""

import json
import os
import subprocess
import sys

CLI_COMMAND = [sys.executable, "-m", "rangegate.cli"]
TIMEOUT_S = 300  # a cold start compiles the kernels


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_cli(*arguments, expected_status=0, **environment):
    """Run `rangegate` with `arguments` and check its exit status against `expected_status`.

    Return the completed process. With `--json`, its `results` attribute is the parsed output.
    """
    process = subprocess.run(
        [*CLI_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        env=os.environ | environment,
    )
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr
    process.results = parse_json_lines(process.stdout) if "--json" in arguments else None
    return process
