"""The explorer's bounded queries on a live engine (status, search, node details, graph view), and their rate limit."""

import asyncio
import time
from array import array
from collections.abc import Callable
from itertools import islice
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from scipy.special import entr

from rsm_stream import limits
from rsm_stream.engine.engine import Engine
from rsm_stream.engine.explanations import explain_node
from rsm_stream.errors import UnavailableError
from rsm_stream.explanations import Explanation, NotClassifiedError
from rsm_stream.explorer import subgraphs
from rsm_stream.graph.index import UNKNOWN_NODE
from rsm_stream.graph.state import GraphState
from rsm_stream.numeric.arrays import Floats, Longs
lazy from rsm_stream.streaming.worker import Worker

BUSY_TIME_FRACTION = 0.04  # of wall-clock time that queries may use while the consumer lag is above 0
_IDLE_TIME_FRACTION = 0.5
_MAX_CREDIT_S = 0.3  # the burst size, which lets the page load without throttling
_MAX_PENDING_QUERY_COUNT = 64
_CREDIT_POLL_INTERVAL_S = 0.05

_MAX_MATCH_COUNT = 8
_MAX_SCANNED_NODE_COUNT = 100_000
_MAX_FEATURE_COUNT, _MAX_TOKEN_COUNT = 24, 4
_EXPLANATION_LIST_LENGTH = 5

MAX_FULL_VIEW_NODE_COUNT, VIEW_SAMPLE_NODE_COUNT, MAX_VIEW_NODE_COUNT = 3_000, 800, 5_000
MAX_VIEW_EDGE_COUNT = 20_000
_MAX_VISIT_COUNT = 120_000  # adjacency slots per query
_SEED_COUNT = 8

NodeId = Annotated[str, Meta(max_length=limits.MAX_ID_LENGTH)]
NodeIds = Annotated[list[NodeId], Meta(max_length=MAX_VIEW_NODE_COUNT)]


class PendingRequestLimit:
    """A context manager that admits `max_count` concurrent requests. `description` names them in the error."""

    def __init__(self, max_count: int, description: str) -> None:
        self._count, self._max_count, self._description = 0, max_count, description

    def __enter__(self) -> None:
        if self._count >= self._max_count:
            raise UnavailableError(f"{self._max_count} {self._description} are pending; try again soon")
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1


class QueryRateLimiter:
    """A token bucket of CPU time that all clients of `graph` share. Queries wait while it is empty."""

    def __init__(self, worker: Worker, graph: str) -> None:
        self._worker, self._graph = worker, graph
        self._credit_s, self._refilled_at = _MAX_CREDIT_S, time.monotonic()
        self._semaphore = asyncio.Semaphore(3)  # lets the page's concurrent requests run between the same two batches
        self._pending_limit = PendingRequestLimit(_MAX_PENDING_QUERY_COUNT, f"queries on graph {graph}")

    async def run_query[Result](self, query: Callable[[Engine], Result]) -> Result:
        """Call `query` with the engine between two batches, and charge its CPU time to the bucket."""

        def run_and_charge(engine: Engine) -> Result:
            start_time = time.thread_time()
            try:
                return query(engine)
            finally:
                self._credit_s -= time.thread_time() - start_time

        with self._pending_limit:
            async with self._semaphore:
                while self._refill_credit() < 0:
                    await asyncio.sleep(_CREDIT_POLL_INTERVAL_S)
                return await self._worker.run_query(self._graph, run_and_charge)

    def _refill_credit(self) -> float:
        time_fraction = BUSY_TIME_FRACTION if self._worker.metrics[self._graph].lag else _IDLE_TIME_FRACTION
        now = time.monotonic()
        self._credit_s = min(self._credit_s + time_fraction * (now - self._refilled_at), _MAX_CREDIT_S)
        self._refilled_at = now
        return self._credit_s


class GraphStatusResponse(Struct):
    """Counters start with this worker. Compute a rate or a mean latency from the difference of two responses."""

    problem: Annotated[str | None, Meta(description="Why this worker is not running the graph, if it is not.")]
    at_rest: bool
    events: int
    predictions: int
    lag: int
    timed_events: int
    latency_sum_s: Annotated[float, Meta(description="The total latency of `timed_events`.")]
    live_accuracy: Annotated[float | None, Meta(description="The accuracy on `recent_labels`.")]
    recent_labels: int


def get_worker_graph_status(worker: Worker, graph: str) -> GraphStatusResponse:
    """Read the status of `graph` from the metrics of `worker`, which never blocks event processing."""
    metrics, errors = worker.metrics[graph], worker.get_readiness_errors()
    problem = errors.get(f"graph {graph}") or errors.get("worker") or errors.get("servers")
    if problem is None and not metrics.is_owned:
        problem = "another worker runs it; open the page of the one whose rsm_owned is 1"
    hits = metrics.accuracy.overall
    return GraphStatusResponse(
        problem=problem,
        at_rest=metrics.at_rest,
        events=metrics.event_count,
        predictions=metrics.prediction_count,
        lag=metrics.lag,
        timed_events=int(metrics.latency_s.counts.sum()),
        latency_sum_s=metrics.latency_s.sum,
        live_accuracy=hits.recent_share,
        recent_labels=hits.recent_checked,
    )


class SearchResponse(Struct):
    ids: list[str]
    complete: Annotated[bool, Meta(description="False if some nodes could be found only by their whole id.")]


class NodeDetails(Struct):
    id: str
    type: str | None
    degree: int
    features: Annotated[list[tuple[str, str]], Meta(description="The first feature names, with abbreviated values.")]
    feature_count: int
    explanation: Annotated[Explanation | None, Meta(description="Null for a node that is not classified.")]


def search_nodes(text: str, engine: Engine) -> SearchResponse:
    """Return the id that equals `text`, then ids that contain it case-insensitively, shortest first."""
    nodes, substring = engine.state.nodes, text.strip().casefold()
    exact_matches = [node_id for node_id in (text, text.strip()) if nodes.find_nodes([node_id])[0] != UNKNOWN_NODE]
    scanned_ids = nodes.ids[: min(nodes.row_count, _MAX_SCANNED_NODE_COUNT)].tolist()
    partial_matches = (node_id for node_id in scanned_ids if node_id and substring in node_id.casefold())
    matches = [*dict.fromkeys(exact_matches + sorted(islice(partial_matches, 50 * _MAX_MATCH_COUNT), key=len))]
    return SearchResponse(matches[:_MAX_MATCH_COUNT], nodes.row_count <= _MAX_SCANNED_NODE_COUNT)


def get_node_details(node_id: str, engine: Engine) -> NodeDetails:
    """Return the type, features and explanation of `node_id`, or raise `NotClassifiedError` if it is unknown."""
    state = engine.state
    if (node := int(state.nodes.find_nodes([node_id])[0])) == UNKNOWN_NODE:
        raise NotClassifiedError(f"there is no node {node_id!r:.200}")
    features = state.features.get_features(node)
    return NodeDetails(
        id=node_id,
        type=state.node_types.get(node),
        degree=int(state.adjacency.neighbours.degrees[node]),
        features=[(name, _summarise_value(value)) for name, value in islice(features.items(), _MAX_FEATURE_COUNT)],
        feature_count=len(features),
        explanation=explain_node(engine, node_id, _EXPLANATION_LIST_LENGTH) if state.classified[node] else None,
    )


def _summarise_value(value: float | bytes | list[str]) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, bytes):
        return f"{len(array('f', value)):,} numbers"
    return ", ".join(value[:_MAX_TOKEN_COUNT]) + (", …" if len(value) > _MAX_TOKEN_COUNT else "")


class GraphViewRequest(Struct, forbid_unknown_fields=True):
    ids: Annotated[NodeIds, Meta(description="Nodes to keep in the view. Unknown ids are ignored.")] = []
    expand: Annotated[
        dict[NodeId, Annotated[int, Meta(ge=0)]],
        Meta(max_length=200, description="Nodes to add, each with the number of neighbours to include."),
    ] = {}
    sample: Annotated[bool, Meta(description="Add all of a small graph, or a sample of a large one.")] = True


class ViewNode(Struct, gc=False):
    id: str
    degree: Annotated[int, Meta(description="The degree in the full graph.")]
    classified: Annotated[bool, Meta(description="False if its type is not among `predict_types`.")]
    given: bool
    label: str | None
    entropy: Annotated[float | None, Meta(description="Normalised entropy: 0 if certain, 1 if uniform.")]


class ViewEdgeType(Struct):
    name: str
    directed: bool


class GraphView(Struct):
    nodes: list[ViewNode]
    edges: Annotated[list[tuple[int, int, int]], Meta(description="Two indices into `nodes`, and one into `types`.")]
    types: list[ViewEdgeType]
    classes: Annotated[list[str], Meta(description="In descending order of label count.")]
    total: Annotated[int, Meta(description="The node count of the full graph.")]
    complete: Annotated[bool, Meta(description="False if edges among `nodes` may be missing.")]
    full: Annotated[bool, Meta(description="True if the view has reached its node limit.")]


def build_graph_view(request: GraphViewRequest, engine: Engine) -> GraphView:
    """Return the nodes that `request` selects, with their published predictions and the edges among them."""
    state, emitter = engine.state, engine.emitter
    nodes = _select_view_nodes(request, state)
    nodes = nodes[np.argsort(state.nodes.id_hashes[nodes])]  # so that the same nodes get the same layout
    graph = subgraphs.extract_subgraph(state, nodes, MAX_VIEW_EDGE_COUNT, _MAX_VISIT_COUNT)
    columns = (
        graph.ids,
        state.adjacency.neighbours.degrees[nodes].tolist(),
        state.classified[nodes].tolist(),
        map(state.labels.get, nodes.tolist()),
        emitter.get_labels(nodes),
        emitter.is_predicted(nodes.astype(np.int32)).tolist(),
        compute_normalized_entropies(emitter.probabilities[nodes]),
    )
    view_nodes = [
        ViewNode(node_id, degree, classified, False, label, entropy if predicted else None)
        if given is None
        else ViewNode(node_id, degree, classified, True, given, 0.0)
        for node_id, degree, classified, given, label, predicted, entropy in zip(*columns, strict=True)
    ]
    return GraphView(
        nodes=view_nodes,
        edges=graph.edges[["src", "dst", "type"]].tolist(),
        types=[ViewEdgeType(*edge_type) for edge_type in graph.edge_types],
        classes=sorted({*state.class_sizes, *engine.model.classes}, key=lambda name: (-state.class_sizes[name], name)),
        total=len(state.nodes),
        complete=graph.is_complete,
        full=len(nodes) == MAX_VIEW_NODE_COUNT,
    )


def extract_selection_subgraph(node_ids: list[str], engine: Engine) -> subgraphs.Subgraph:
    """Extract the subgraph that `node_ids` induce."""
    nodes = subgraphs.find_node_indices(engine.state, node_ids)
    return subgraphs.extract_subgraph(engine.state, nodes, _MAX_VISIT_COUNT // 2, _MAX_VISIT_COUNT)


def compute_normalized_entropies(probabilities: Floats) -> list[float]:
    """Return the entropy of each row of `probabilities`, divided by the maximum entropy."""
    nats = entr(probabilities).sum(1, dtype=np.float64)
    entropies: list[float] = np.minimum(nats / np.log(max(probabilities.shape[1], 2)), 1).round(3).tolist()
    return entropies


def _select_view_nodes(request: GraphViewRequest, state: GraphState) -> Longs:
    """At the node limit, the latest expansions evict the last of `request.ids`."""
    requested, expanded, visit_budget = subgraphs.find_node_indices(state, request.ids), [], _MAX_VISIT_COUNT
    for node_id, count in reversed(request.expand.items()):
        for node in subgraphs.find_node_indices(state, [node_id]).tolist():
            degree = int(state.adjacency.neighbours.degrees[node])
            visit_budget -= (visit_count := min(degree, subgraphs.MAX_RANKED_NEIGHBOUR_COUNT, visit_budget))
            expanded += [np.array([node]), subgraphs.rank_neighbours(state, node, visit_count)[:count]]
    parts = [requested[:1], *expanded, requested]
    if request.sample and len(state.nodes) <= MAX_FULL_VIEW_NODE_COUNT:
        parts.append(subgraphs.get_live_nodes(state))
    elif request.sample and len(requested) < VIEW_SAMPLE_NODE_COUNT:
        parts.append(subgraphs.sample_nodes(state, requested[:0], VIEW_SAMPLE_NODE_COUNT, _SEED_COUNT))
    return subgraphs.concatenate_unique(*parts)[:MAX_VIEW_NODE_COUNT]
