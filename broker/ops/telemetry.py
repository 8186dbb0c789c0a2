"""Turns on what `[telemetry]` asks for. Without an endpoint, nothing is imported and nothing is wrapped."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from broker.config import TelemetrySettings
from broker.domain.errors import SetupError
from broker.ops import logs

if TYPE_CHECKING:
    from litestar import Litestar
    from litestar.types import ASGIApp

    from broker.host.host import Host


def check_telemetry(settings: TelemetrySettings) -> None:
    if settings.endpoint is None:
        return
    if settings.endpoint.username or settings.endpoint.password or settings.endpoint.query:
        message = "`telemetry.endpoint` holds a user name, password or query"
        raise SetupError("invalid_config", message, "give credentials in OTEL_EXPORTER_OTLP_HEADERS")
    try:
        import_module("broker.ops.exporting")
    except ModuleNotFoundError as error:
        message = f"`telemetry.endpoint` is set, but `{error.name}` is not installed"
        hint = "install broker with its `telemetry` extra, or remove the setting"
        raise SetupError("invalid_config", message, hint) from None


@asynccontextmanager
async def observed(host: "Host", app: "Litestar") -> AsyncIterator["ASGIApp"]:
    settings = host.config.telemetry
    check_telemetry(settings)
    if settings.log_level == "debug":
        host.recorder.listeners.append(logs.log_receipt)
    if settings.endpoint is None:
        yield app
        return
    from broker.ops.exporting import exporting

    async with exporting(host, app) as traced:
        yield traced
