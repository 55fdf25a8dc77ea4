"""Prometheus metrics. Each server has its own registry, so two can live in one process."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits.server.resident import Resident
from samebits.server.rota import Rota

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_TOTALS = {
    "steps": "Engine steps.",
    "computed_tokens": "Tokens run through the model.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens guessed ahead.",
    "accepted_tokens": "Guesses that were right.",
    "preemptions": "Sequences put back for lack of cache.",
    "model_loads": "Times that the model was loaded.",
}
_LEVELS = {
    "running_sequences": "Sequences in the batch.",
    "waiting_sequences": "Sequences waiting for the batch or an image.",
    "cache_usage_ratio": "Share of the cache that running sequences hold.",
    "model_loaded": "Whether the model is in memory.",
    "model_memory_bytes": "The model's weights and cache.",
    "model_waiting_requests": "Requests waiting for the model to load, or for memory.",
}

M = TypeVar("M", Counter, Histogram)


class Metrics(Collector):
    """With several models, each metric has the label `model`."""

    def __init__(self, rota: Rota, fingerprints: Callable[[], dict[str, str]]) -> None:
        self._rota, self._fingerprints = rota, fingerprints
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="samebits", registry=registry)
        timer = partial(Histogram, namespace="samebits", registry=registry, buckets=_SECONDS)
        model = self.labels_for("model")
        self.requests = counter("requests", "Finished HTTP requests.", ["route", "status", *model])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests.", model)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the cache.", model)
        self.answer_seconds = timer(
            "answer_seconds", "From a request's arrival to the end of its answer.", model
        )
        self.first_token_seconds = timer(
            "first_token_seconds", "From a streamed request's arrival to its first token.", model
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def labels_for(self, model: str) -> list[str]:
        return [model] if self._rota.residents[1:] else []

    def collect(self) -> Iterator[Metric]:
        """Reads the engines' own numbers when asked, which costs a step nothing."""
        served = InfoMetricFamily("samebits_model", "What is being served.")
        for model, fingerprint in self._fingerprints().items():
            served.add_metric([], {"model": model, "fingerprint": fingerprint})
        yield served
        numbers = {each.name: self._numbers(each) for each in self._rota.residents}
        for name, meaning in (_TOTALS | _LEVELS).items():
            kind = CounterMetricFamily if name in _TOTALS else GaugeMetricFamily
            family = kind(f"samebits_{name}", meaning, labels=self.labels_for("model"))
            for model, own in numbers.items():
                family.add_metric(self.labels_for(model), own.get(name, 0))
            yield family
        if budget := self._rota.budget:
            yield GaugeMetricFamily("samebits_memory_budget_bytes", "For all models.", budget)

    def _numbers(self, resident: Resident) -> dict[str, float]:
        numbers: dict[str, float] = {
            **resident.work_done(),
            "model_loads": resident.loads,
            "model_memory_bytes": resident.taken_bytes,
            "model_waiting_requests": self._rota.waiting_for(resident),
        }
        if loaded := resident.loaded:
            scheduler = loaded.variant.engine.scheduler
            numbers |= {
                "model_loaded": 1,
                "running_sequences": len(scheduler.running),
                "waiting_sequences": len(scheduler.waiting) + len(scheduler.aside),
                "cache_usage_ratio": 1 - scheduler.pool.available / scheduler.pool.size,
            }
        return numbers


def labelled(metric: M, labels: Sequence[str]) -> M:
    return metric.labels(*labels) if labels else metric
