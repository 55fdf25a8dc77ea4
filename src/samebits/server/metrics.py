"""Prometheus metrics. Each server has its own registry, so two can live in one process."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits.engine.core import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics:
    def __init__(self, engine: Engine, model: str, fingerprint: str) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="samebits", registry=registry)
        timer = partial(Histogram, namespace="samebits", registry=registry, buckets=_SECONDS)
        self.requests = counter("requests", "Finished HTTP requests.", ["route", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the cache.")
        self.answer_seconds = timer(
            "answer_seconds", "From a request's arrival to the end of its answer."
        )
        self.first_token_seconds = timer(
            "first_token_seconds", "From a streamed request's arrival to its first token."
        )
        served = Info("samebits_model", "What is being served.", registry=registry)
        served.info({"model": model, "fingerprint": fingerprint})
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(engine))


class _EngineCollector(Collector):
    """Reads the engine's own numbers when asked, which costs a step nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        counters, scheduler = self._engine.counters, self._engine.scheduler
        totals = {
            "steps": ("Engine steps.", counters.steps),
            "computed_tokens": ("Tokens run through the model.", counters.computed_tokens),
            "generated_tokens": ("Tokens generated.", counters.generated_tokens),
            "drafted_tokens": ("Tokens guessed ahead.", counters.drafted_tokens),
            "accepted_tokens": ("Guesses that were right.", counters.accepted_tokens),
            "preemptions": ("Sequences put back for lack of cache.", scheduler.preemptions),
        }
        waiting = len(scheduler.waiting) + len(scheduler.aside)
        in_use = 1 - scheduler.pool.available / scheduler.pool.size
        levels = {
            "running_sequences": ("Sequences in the batch.", len(scheduler.running)),
            "waiting_sequences": ("Sequences waiting for the batch or an image.", waiting),
            "cache_usage_ratio": ("Share of the cache that running sequences hold.", in_use),
        }
        for name, (meaning, total) in totals.items():
            yield CounterMetricFamily(f"samebits_{name}", meaning, total)
        for name, (meaning, level) in levels.items():
            yield GaugeMetricFamily(f"samebits_{name}", meaning, level)
