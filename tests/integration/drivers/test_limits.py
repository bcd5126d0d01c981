import json
import subprocess
import sys
from pathlib import Path

READ_WITH_MEMORY_LIMIT_SCRIPT = """
import json, resource, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
from tests.support.malformed_scans import write_malformed_scans
from rangegate.drivers.formats import read_frame
from rangegate.drivers.formats.text_parsing import parse_decimals
parse_decimals(b"0", 1)
for path, expected_message in write_malformed_scans(Path(sys.argv[1])).items():
    start = time.process_time()
    message = str(read_frame(str(path)).scan)
    print(json.dumps([path.name, expected_message, message, time.process_time() - start]))
"""


def test_malformed_scans_fail_quickly_under_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # as the CLI sets it
    command = [sys.executable, "-c", READ_WITH_MEMORY_LIMIT_SCRIPT, tmp_path]
    results = subprocess.check_output(command, cwd=Path(__file__).parents[3]).splitlines()
    assert len(results) >= 10
    for name, expected_message, message, cpu_time_s in map(json.loads, results):
        assert expected_message in message, name
        assert cpu_time_s < 1, name
