"""Prometheus metrics record timings as they happen, and take all else from the status."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from laneway_abi.protocol.options import PRIORITIES, Priority
from laneway_abi.protocol.records import Status
from laneway_daemon.observe.timeline import Timeline

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """This holds a daemon's Prometheus histograms and counters, and its `Timeline`.

    All models record their latencies, yields, ring errors and request outcomes in the same one.
    `render` gives the body of `GET /metrics`.
    """

    def __init__(self) -> None:
        self.timeline = Timeline()
        registry = self._registry = CollectorRegistry()

        def by_priority(name: str, about: str) -> dict[Priority, Histogram]:
            """Register a histogram of seconds, and return its series for each priority."""
            histogram = Histogram(
                f"laneway_{name}_seconds", about, ["priority"], buckets=_SECONDS, registry=registry
            )
            return {priority: histogram.labels(priority) for priority in PRIORITIES}

        self.first_token = by_priority("first_token", "From a request's arrival to its first token")
        self.token_gap = by_priority("token_gap", "Between a lane's steps that give tokens")
        self.queue = by_priority("queue", "From a request's arrival to its first lane")
        self.yield_delay = Histogram(
            "laneway_yield_delay_seconds",
            "From asking a worker to yield until it has",
            buckets=_SECONDS,
            registry=registry,
        )
        self.yields = Counter(
            "laneway_yields", "Ticks that a worker was asked to end", registry=registry
        )
        self.ring_errors = Counter(
            "laneway_ring_errors", "References that a ring refused", registry=registry
        )
        self.outcomes = Counter(
            "laneway_requests",
            "Ended requests, by finish reason or error code",
            ["outcome"],
            registry=registry,
        )

    def render(self, status: Status) -> bytes:
        """Return the recorded metrics and those from `status`, in Prometheus's text format."""
        return generate_latest(self._registry) + render_status(status)


def render_status(status: Status) -> bytes:
    """Return only the metrics that follow from a status, in Prometheus's text format."""
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    """This Prometheus collector turns one `Status` into gauges and counters for `render_status`."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the whole daemon, and then of its lanes, models and workers."""
        status, totals = self._status, self._status.totals
        yield GaugeMetricFamily("laneway_ready", "1 if requests can be served", status.ready)
        yield GaugeMetricFamily("laneway_queued_requests", "Requests without a lane", status.queued)
        yield GaugeMetricFamily(
            "laneway_disk_cache_bytes", "The disk cache's size", status.disk_cache_bytes
        )
        for name, about, count in (
            ("computed_tokens", "Tokens run through the model", totals.computed_tokens),
            ("generated_tokens", "Tokens drawn", totals.generated_tokens),
            ("cached_tokens", "Prompt tokens taken from the prefix cache", totals.cached_tokens),
            ("cache_hits", "Requests that found a prefix in the cache", totals.cache_hits),
            ("disk_cached_tokens", "Tokens read from the disk cache", totals.disk_cached_tokens),
            ("disk_cache_hits", "Prefixes read from the disk cache", totals.disk_cache_hits),
            ("preemptions", "Lanes taken from a request", totals.preemptions),
        ):
            yield CounterMetricFamily(f"laneway_{name}", about, count)

        lanes = GaugeMetricFamily("laneway_lanes", "Busy lanes", labels=["priority"])
        for priority in PRIORITIES:
            lanes.add_metric([priority], sum(lane.priority == priority for lane in status.lanes))
        yield lanes

        loaded = GaugeMetricFamily("laneway_model_loaded", "1 while it is ready", labels=["model"])
        for model in status.models:
            loaded.add_metric([model.name], model.state == "ready")
        yield loaded

        workers, models = status.workers, [worker.model for worker in status.workers]
        labels = [[model, str(models[:index].count(model))] for index, model in enumerate(models)]
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        used = [w.kv_tokens_used for w in workers]
        for kind, name, about, values in (
            (gauge, "kv_tokens", "The KV pool's size", [w.kv_tokens for w in workers]),
            (gauge, "kv_used_tokens", "KV held by lanes and the cache", used),
            (gauge, "worker_memory_bytes", "Resident memory", [w.memory_bytes for w in workers]),
            (counter, "worker_cpu_seconds", "CPU time", [w.cpu_ms / 1000 for w in workers]),
            (counter, "worker_restarts", "Replacements", [w.restarts for w in workers]),
        ):
            family = kind(f"laneway_{name}", about, labels=["model", "worker"])
            for label, value in zip(labels, values, strict=True):
                family.add_metric(label, value)
            yield family
