"""Runs the CLI entry point. The fork server preloads this module, and so the compiled matcher."""

import os
import resource
import sys

from rangegate.cli.main import main
from rangegate.drivers.formats.text_parsing import parse_decimals
from rangegate.matcher.warmup import warm_up_recognizer
from tests.support.recognizers import BASELINE_RECOGNIZER

MAX_ADDRESS_SPACE_BYTES = 2 * 10**9

warm_up_recognizer(BASELINE_RECOGNIZER)
parse_decimals(b"0", 1)


def run_command(arguments, log_path, plugin_directory):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    sys.path.append(plugin_directory)
    sys.argv = ["rangegate", *arguments]
    main()
