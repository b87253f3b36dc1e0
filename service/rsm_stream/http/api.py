"""Health, metrics, node look-up and event submission: the routes that any worker of a graph can serve."""

import asyncio
import io
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from msgspec import Struct
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from rsm_stream import limits
from rsm_stream.backends.base import Topology
from rsm_stream.events import Rejection
from rsm_stream.http.routing import (
    GRAPH_PATH,
    IS_AUTHORIZED,
    JSON_MEDIA_TYPE,
    Route,
    check_content_length,
    create_error_response,
    create_json_response,
    get_graph_name,
    read_body,
)
from rsm_stream.ingest.decoder import EventDecoder, filter_sendable_lines, iter_line_batches
from rsm_stream.ingest.deserializer import RecordDeserializer
from rsm_stream.ingest.records import RecordBatch
from rsm_stream.predictions import Prediction
from rsm_stream.streaming.metrics import METRICS_CONTENT_TYPE, render_metrics
from rsm_stream.streaming.worker import Worker

_MAX_LISTED_REJECTION_COUNT = 100
_MAX_CONCURRENT_POST_COUNT = 8  # bounds the memory of request bodies; further requests queue

EventsPostedCallback = Callable[[Sequence[bytes]], None]  # called with each request's lines, after they are sent


class HealthResponse(Struct):
    alive: bool


class ReadinessResponse(Struct):
    ready: bool
    problems: dict[str, str]


class GraphListResponse(Struct):
    graphs: list[str]


class RejectedLine(Struct):
    line: int
    reason: str


class PostEventsResponse(Struct):
    accepted: int
    rejected: int
    rejections: list[RejectedLine]


class ServiceApi:
    """The handlers for the graphs of `worker`. `handle_NAME` has the OpenAPI operation id NAME."""

    def __init__(self, worker: Worker, on_posted: EventsPostedCallback | None) -> None:
        self._worker, self._on_posted = worker, on_posted
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._decoder = EventDecoder()
        self._post_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_POST_COUNT)

    def get_routes(self) -> list[Route]:
        return [
            Route("GET", "/healthz", self.handle_health, HealthResponse),
            Route("GET", "/readyz", self.handle_readiness, ReadinessResponse, status_codes=(200, 503)),
            Route("GET", "/metrics", self.handle_metrics, "text/plain"),
            Route("GET", "/v1/graphs", self.handle_graphs, GraphListResponse),
            Route("GET", GRAPH_PATH + "/nodes/{id}", self.handle_node, Prediction),
            Route(
                "POST",
                GRAPH_PATH + "/events",
                self.handle_events,
                PostEventsResponse,
                body_type="application/jsonl",
                status_codes=(202, 400),
            ),
        ]

    async def handle_health(self, _request: web.Request) -> HealthResponse:
        """Answers while the process runs."""
        return HealthResponse(alive=True)

    async def handle_readiness(self, request: web.Request) -> web.Response:
        """Whether kernels are compiled, the servers answer and this worker's graphs are loaded.

        `problems` names graphs and servers, so it is empty for an unauthorized caller.
        """
        problems = self._worker.get_readiness_errors()
        readiness = ReadinessResponse(not problems, problems if request[IS_AUTHORIZED] else {})
        return create_json_response(readiness, status=503 if problems else 200)

    async def handle_metrics(self, _request: web.Request) -> web.Response:
        """Prometheus metrics."""
        page = render_metrics(self._worker.metrics) + generate_latest(self._registry)
        return web.Response(body=page, headers={"Content-Type": METRICS_CONTENT_TYPE})

    async def handle_graphs(self, _request: web.Request) -> GraphListResponse:
        """The graphs that this worker was given."""
        return GraphListResponse(list(self._worker.metrics))

    async def handle_node(self, request: web.Request) -> web.Response:
        """A node's checkpointed prediction, from the store."""
        graph, node_id = get_graph_name(request, self._worker.metrics), request.match_info["id"]
        stored = await self._worker.backend.get_state_store(graph).get_field(
            "predictions", node_id.encode(errors="replace")
        )
        if stored is None:
            return create_error_response(
                404, f"graph {graph} has no node {node_id!r}, or its type is not one of predict_types"
            )
        return web.Response(body=stored, content_type=JSON_MEDIA_TYPE)

    async def handle_events(self, request: web.Request) -> web.Response:
        """Takes events as JSON Lines, through Kafka when there is one. 400 if all were bad."""
        graph = get_graph_name(request, self._worker.metrics)
        check_content_length(request)
        async with self._post_semaphore:
            topology = self._worker.backend.get_event_log(graph).topology
            lines, response = await asyncio.to_thread(self._validate_body, await read_body(request), topology)
            await self._worker.backend.send_events(graph, lines)
        if self._on_posted is not None:
            self._on_posted(lines)
        return create_json_response(response, status=400 if response.rejected and not response.accepted else 202)

    def _validate_body(self, body: bytes, topology: Topology) -> tuple[list[bytes], PostEventsResponse]:
        """Return the lines of `body` to send to the events topic, and the response that reports the invalid ones."""
        if body.count(b"\n", 0, -1) >= limits.MAX_REQUEST_LINE_COUNT:
            raise web.HTTPRequestEntityTooLarge(limits.MAX_REQUEST_BYTES)
        sendable_lines: list[bytes] = []
        response = PostEventsResponse(0, 0, [])
        for first_line, lines in iter_line_batches(io.BytesIO(body), 10_000):
            accepted_count, rejections = self._validate_lines(lines, topology)
            response.accepted += accepted_count
            response.rejected += len(rejections)
            for position, reason in rejections[: _MAX_LISTED_REJECTION_COUNT - len(response.rejections)]:
                response.rejections.append(RejectedLine(first_line + position, reason))
            sendable_lines += filter_sendable_lines(lines)
        return sendable_lines, response

    def _validate_lines(self, lines: Sequence[bytes], topology: Topology) -> tuple[int, list[Rejection]]:
        """Deserialize `lines` as the graph's task will. Return the number of valid lines, and the rejections."""
        topic = topology.topics.events
        sources = [source for source in topology.sources if source.topic == topic]
        deserializer = RecordDeserializer(sources, self._decoder)
        batch = RecordBatch.from_lines([None if line.isspace() else line for line in lines], topic)
        decoded = deserializer.deserialize_batch(batch)
        if not deserializer.has_mapped_sources:
            return len(decoded.events), decoded.rejections
        valid_indices, causes = set(decoded.record_indices), dict(decoded.rejections)
        template = (
            "{topic} is read with {reader}, which does not take this line ({cause}). "
            "To send JSON events too, give its messages a [[source]] topic of their own"
        )
        format_reason = partial(template.format, topic=topic, reader=sources[0].decoder or "a mapping")
        return len(valid_indices), [
            Rejection(index, format_reason(cause=causes.get(index, "it gives no event")))
            for index, value in enumerate(batch.values)
            if value and index not in valid_indices
        ]
