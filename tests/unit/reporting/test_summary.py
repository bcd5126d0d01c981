import numpy as np

from rangegate.reporting.evaluation.dataset import Attempt, Dataset
from rangegate.reporting.evaluation.methods import MethodResult, make_failure_result
from rangegate.reporting.evaluation.runner import TrialResults
from rangegate.reporting.evaluation.summary import summarize_trials


def test_failures_count_as_errors():
    def make_result(*claims):
        claims = np.array(claims, float)
        best, ranking = int(claims.argmax()), np.argsort(-claims).tolist()
        accepted = best if claims[best] >= 10 else None
        return MethodResult(
            "", "local", accepted, ranking, claims[best], best, claims, claims >= 10
        )

    failure = make_failure_result("no_face", "locate", 2)
    ada, bob = [make_result(12, 0), failure], [make_result(1, 5), make_result(11, 3)]
    cy, eve = [make_result(0, 1), make_result(0, 1)], [make_result(0, 13), failure]
    names = ["ada", "ada", "bob", "bob", "cy", "cy", "eve", "eve"]
    attempts = [Attempt(name, (), ()) for name in names]
    dataset = Dataset("synthetic", {"ada": [], "bob": [], "cy": []}, attempts, [])
    trials = TrialResults(dataset, ["ada", "bob"], {"cy": "no face"}, ada + bob + cy + eve)
    summary = summarize_trials("synthetic", trials, [], {})
    counts = {name: (rate.count, rate.total) for name, rate in vars(summary.rates).items()}
    assert counts == {
        "rank_1": (2, 6),
        "fnir": (5, 6),
        "fpir": (1, 1),  # the other non-mated probe was never compared
        "misidentified": (1, 6),
        "fnmr": (5, 6),
        "fmr": (2, 9),
        "failure_to_acquire": (2, 8),
        "located": (6, 8),
    }
    assert summary.cmc == [2 / 6, 3 / 6]
    assert summary.failure_to_enrol.rate == 1 / 3
