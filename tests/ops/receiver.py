"""An OTLP/HTTP receiver on loopback, which decodes the protobuf."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return list(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, receiver = self.rfile.read(int(self.headers["content-length"])), self.server
        receiver.bodies.append(body)
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                receiver.resource = attributes(resource.resource)
                receiver.spans += [span for scope in resource.scope_spans for span in scope.spans]
        elif self.path == "/v1/metrics":
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                receiver.metrics |= {m.name: m for scope in resource.scope_metrics for m in scope.metrics}
        receiver.answering.wait(300)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.spans, self.metrics, self.resource = [], [], {}, {}
        self.answering = threading.Event()
        self.answering.set()

    def total(self, name, **wanted):
        """The sum of the latest points with these `broker.*` attributes. Of a histogram, their count."""
        if (metric := self.metrics.get(name)) is None:
            return None
        kind = metric.WhichOneof("data")
        return sum(
            point.count if kind == "histogram" else point.as_int
            for point in getattr(metric, kind).data_points
            if {f"broker.{key}": value for key, value in wanted.items()}.items() <= attributes(point).items()
        )


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.answering.set()
            receiver.shutdown()
