"""`make bench`: runs the benchmarks named as arguments, or all of them."""

import importlib
import os
import sys

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["RANGEGATE_MODELS"] = "/nonexistent"  # benchmarks opt in to the embedding model

PARTS = (
    "icp",
    "latency",
    "preselection",
    "embedding",
    "stream",
    "lifecycle",
    "commands",
    "storage",
    "replication",
    "console",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        importlib.import_module(f"benchmarks.speed.{name}").main()
    from benchmarks.speed.harness import TARGET_RESULTS
    from rangegate.cli.evaluation import print_tables
    from rangegate.reporting.evaluation.tables import Table

    if TARGET_RESULTS:
        print_tables([Table("Targets", ("benchmark", "measured", "target", ""), TARGET_RESULTS)])
