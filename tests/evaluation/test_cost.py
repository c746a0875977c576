import numpy as np
from helpers import create_random_classifier, create_toy_branch

from kcotton.evaluation import cost
from kcotton.utils.usage import Usage


def test_latency_is_cached_per_architecture(cache, monkeypatch):
    timings = iter([1.0, 2.0])
    monkeypatch.setattr(cost, "measure_median_ms", lambda work: next(timings))
    monkeypatch.setattr(cost, "is_machine_idle", lambda: True)
    photos = np.random.default_rng(0).uniform(0, 255, (12, 32, 32, 3)).astype("float32")

    def measure_toy_cost(width, seed):
        classifier = create_random_classifier([create_toy_branch("b", width, 8, seed)], photos)
        return cost.measure_cost(classifier, 0, Usage(), cache)

    first, retrained, wider = measure_toy_cost(4, 0), measure_toy_cost(4, 1), measure_toy_cost(6, 0)
    assert [first.latency_ms, retrained.latency_ms, wider.latency_ms] == [1, 1, 2]
    assert 0 < first.multiply_adds == retrained.multiply_adds < wider.multiply_adds


def test_latency_under_load_is_remeasured_when_idle(cache, monkeypatch):
    timings, idle = iter([9.0, 1.0]), iter([False, False, True, False, True])
    monkeypatch.setattr(cost, "measure_median_ms", lambda work: next(timings))
    monkeypatch.setattr(cost, "is_machine_idle", lambda: next(idle))
    photos = np.random.default_rng(0).uniform(0, 255, (12, 32, 32, 3)).astype("float32")
    classifier = create_random_classifier([create_toy_branch("b", 4, 8, 0)], photos)
    costs = [cost.measure_cost(classifier, 0, Usage(), cache) for _ in range(5)]
    assert [result.latency_ms for result in costs] == [9, 9, 1, 1, 1]
