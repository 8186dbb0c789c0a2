"""Sends traces and metrics over OTLP/HTTP, from threads that no call and no shutdown depends on."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from threading import Thread
from time import monotonic

from litestar import Litestar
from litestar.types import ASGIApp
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from broker.host.host import Host
from broker.ops.metrics import Metrics
from broker.ops.tracing import Tracing

log = logging.getLogger(__name__)

_LAST_EXPORT_S = 1


@asynccontextmanager
async def exporting(host: Host, app: Litestar) -> AsyncIterator[ASGIApp]:
    """The providers are not made global. That would turn on libraries' spans, which quote error texts."""
    settings, release = host.config.telemetry, version("broker")
    base, interval_ms = str(settings.endpoint).rstrip("/"), settings.interval_s * 1000
    ours = Resource.create({"service.name": "broker", "service.version": release})
    resource = ours.merge(OTELResourceDetector().detect())

    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    spans = OTLPSpanExporter(f"{base}/v1/traces")
    tracers.add_span_processor(BatchSpanProcessor(spans, schedule_delay_millis=interval_ms))
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{base}/v1/metrics"), interval_ms)
    meters = MeterProvider([reader], resource=resource, shutdown_on_exit=False)

    metrics = Metrics(host, meters.get_meter("broker", release))
    try:
        yield Tracing(host, app, tracers.get_tracer("broker", release), metrics)
    finally:
        await _flush(tracers, meters)
        metrics.close()


async def _flush(*providers: TracerProvider | MeterProvider) -> None:
    """Daemon threads, because the SDK would wait half a minute for a receiver that does not answer."""
    threads = [Thread(target=provider.shutdown, daemon=True) for provider in providers]
    for thread in threads:
        thread.start()
    deadline = monotonic() + _LAST_EXPORT_S
    while any(thread.is_alive() for thread in threads):
        if monotonic() >= deadline:
            log.warning("the telemetry receiver did not take the last export in time")
            return
        await asyncio.sleep(0.01)
