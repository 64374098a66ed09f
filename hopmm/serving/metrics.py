"""What `/metrics` tells Prometheus."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from starlette.requests import ClientDisconnect

from hopmm.serving.batching import Batcher
from hopmm.serving.jobs import Job
from hopmm.serving.protocol import ApiError
from hopmm.utils.extras import import_extra

prometheus = import_extra('prometheus_client', 'serve', 'hopmm serve')

CLIENT_LEFT = 499  # as nginx counts it
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


@dataclass
class Visit:
    job: Job | None = None
    """Set once the request has been parsed."""


class Metrics:
    def __init__(self, batcher: Batcher) -> None:
        self._registry = prometheus.CollectorRegistry()  # the global one would mix two apps
        prometheus.ProcessCollector(registry=self._registry)
        own = dict(namespace='hopmm', registry=self._registry)
        counter, histogram = prometheus.Counter, prometheus.Histogram
        self._requests = counter('requests', 'Chat requests, by how they ended', ['status'], **own)
        self._prompt_tokens = counter('prompt_tokens', 'Of the answered requests', **own)
        self._completion_tokens = counter('completion_tokens', 'Of the answered requests', **own)
        self._seconds = histogram(
            'request_seconds', "From a request's arrival to its last token", buckets=_SECONDS, **own
        )
        self._first_token = histogram(
            'time_to_first_token_seconds', "From a request's arrival", buckets=_SECONDS, **own
        )
        in_progress = prometheus.Gauge('requests_in_progress', 'Those that wait or run', **own)
        in_progress.set_function(lambda: batcher.taken_slots)

    def as_text(self) -> tuple[bytes, str]:
        """Returns the metrics in Prometheus's text format, and their content type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST

    @contextmanager
    def counting(self) -> Iterator[Visit]:
        """Records one request. A failure in mid-stream counts under its error, not as 200."""
        visit, start, status = Visit(), monotonic(), 500
        try:
            yield visit
            status = self._count_answer(visit.job, start) if visit.job else status
        except ApiError as error:
            status = error.status
            raise
        except ClientDisconnect:
            status = CLIENT_LEFT
            raise
        finally:
            self._requests.labels(status).inc()

    def _count_answer(self, job: Job, start: float) -> int:
        if not job.finish_reason:
            return job.error.status if job.error else CLIENT_LEFT
        self._prompt_tokens.inc(job.usage['prompt_tokens'])
        self._completion_tokens.inc(job.usage['completion_tokens'])
        self._first_token.observe(job.first_token_time - start)
        self._seconds.observe(monotonic() - start)
        return 200
