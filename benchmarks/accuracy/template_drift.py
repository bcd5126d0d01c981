"""Measures whether a sequence of look-alikes can move a template to an impostor's face."""

from benchmarks.accuracy.false_accepts import load_head_models
from rangegate.cli.evaluation import print_tables
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator.population import Population
from rangegate.reporting.evaluation.tables import Table
from tests.support.look_alikes import TEST_YAWS, run_drift_attack
from tests.support.recognizers import load_embedding_recognizer

PAIR_COUNT = 100


def main():
    population = Population(load_head_models()[-1:], 24, "drift")

    def run_pair(index):
        (victim, rng), (impostor, _) = map(population.sample_person, (2 * index, 2 * index + 1))
        return run_drift_attack(victim, impostor, load_embedding_recognizer(), rng)

    results = map_in_processes(run_pair, PAIR_COUNT, "Look-alikes")
    fractions = [fraction for result in results for fraction in result.learned_fractions]
    scan_count = PAIR_COUNT * len(TEST_YAWS)
    rows = [
        ("views added", str(len(fractions))),
        ("the most of the impostor's shape in one", f"{max(fractions, default=0):.0%}"),
        ("impostor accepted before", f"{sum(r.accepts_before for r in results)} of {scan_count}"),
        ("impostor accepted after", f"{sum(r.accepts_after for r in results)} of {scan_count}"),
    ]
    print_tables([Table("Template drift, on simulated faces", ("measure", "measured"), rows)])
