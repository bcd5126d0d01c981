"""Prometheus metrics, derived from the published events. They identify no person."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server
from prometheus_client.process_collector import ProcessCollector

from rangegate.common.errors import SetupError
from rangegate.daemon.events.messages import Decision, Status
from rangegate.daemon.events.problems import ProblemCode
from rangegate.gallery.errors import UnavailableError

LATENCY_BUCKETS_S = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 3)


class Metrics:
    def __init__(self, listen: str) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        label_names = ("checkpoint", "source")

        def create_gauge(name: str, description: str) -> Gauge:
            return Gauge(f"rangegate_{name}", description, label_names, registry=registry)

        self._decision_counter = Counter(
            "rangegate_decisions",
            "Published decisions.",
            (*label_names, "result", "reason", "stage"),
            registry=registry,
        )
        self._latency_histogram = Histogram(
            "rangegate_decision_seconds",
            "From the frame being in memory to the decision.",
            label_names,
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self._ready_gauge = create_gauge("ready", "1 unless the daemon reports a problem.")
        self._scanner_gauge = create_gauge("scanner_up", "0 while the scanner fails.")
        self._people_gauge = create_gauge("people", "The size of the gallery.")
        self._heartbeat_gauge = create_gauge(
            "heartbeat_timestamp_seconds", "When the daemon last reported."
        )
        host, _, port = listen.rpartition(":")
        try:
            self._server, _ = start_http_server(int(port), host.strip("[]"), registry)
        except (OSError, OverflowError) as error:
            error_type = UnavailableError if isinstance(error, OSError) else SetupError
            raise error_type(f"metrics.listen: {error}") from error

    def publish(self, event: Decision | Status) -> None:
        labels = event.checkpoint, event.source
        if isinstance(event, Decision):
            self._decision_counter.labels(
                *labels, event.decision, event.reason, event.stage or "none"
            ).inc()
            self._latency_histogram.labels(*labels).observe(event.elapsed_ms / 1000)
            return
        self._ready_gauge.labels(*labels).set(event.state == "ready")
        self._scanner_gauge.labels(*labels).set(
            ProblemCode.SCANNER_FAILED not in event.problem_codes
        )
        self._people_gauge.labels(*labels).set(event.people)
        self._heartbeat_gauge.labels(*labels).set_to_current_time()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
