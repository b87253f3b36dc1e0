"""The routes that query a live engine. Only the worker that owns the graph can serve them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from rsm_stream.engine.engine import Engine
from rsm_stream.engine.explanations import MAX_LIST_LENGTH, explain_node, suggest_nodes_to_label
from rsm_stream.explanations import Explanation, Suggestion
from rsm_stream.explorer import queries
from rsm_stream.explorer.queries import GraphStatusResponse, GraphView, GraphViewRequest, NodeDetails, SearchResponse
from rsm_stream.explorer.subgraphs import SubgraphStatistics, compute_subgraph_statistics
from rsm_stream.explorer.trial_executor import TrialExecutor
from rsm_stream.explorer.trial_schema import ModelSelection, TrialRequest, TrialResult, render_settings_file
from rsm_stream.http.routing import GRAPH_PATH, JSON_MEDIA_TYPE, Route, get_graph_name
from rsm_stream.settings import GraphSettings
from rsm_stream.streaming.worker import Worker

_TOML_TYPE = "application/toml"


class _ListQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=0, le=MAX_LIST_LENGTH, description="The maximum length of each list.")] = 10


class _SearchQuery(Struct):
    text: queries.NodeId


class _NodeQuery(Struct):
    id: queries.NodeId


class SelectionRequest(Struct, forbid_unknown_fields=True):
    ids: queries.NodeIds


class QueryApi:
    """`handle_NAME` has the OpenAPI operation id NAME, and its docstring is the operation's description."""

    def __init__(self, worker: Worker, settings: GraphSettings, trial_executor: TrialExecutor) -> None:
        self._worker, self._settings, self._trial_executor = worker, settings, trial_executor
        self._rate_limiters = {graph: queries.QueryRateLimiter(worker, graph) for graph in worker.metrics}
        self._statistics_lock = asyncio.Lock()

    def get_routes(self) -> list[Route]:
        return [
            Route("GET", GRAPH_PATH, self.handle_status, GraphStatusResponse),
            Route(
                "GET",
                GRAPH_PATH + "/nodes/{id}/explanation",
                self.handle_explanation,
                Explanation,
                query_type=_ListQuery,
            ),
            Route(
                "GET",
                GRAPH_PATH + "/worth-labelling",
                self.handle_worth_labelling,
                list[Suggestion],
                query_type=_ListQuery,
            ),
            Route("GET", GRAPH_PATH + "/search", self.handle_search, SearchResponse, query_type=_SearchQuery),
            # A browser cannot put the ids "." and ".." into a path.
            Route("GET", GRAPH_PATH + "/details", self.handle_details, NodeDetails, query_type=_NodeQuery),
            Route("POST", GRAPH_PATH + "/drawing", self.handle_drawing, GraphView, body_type=GraphViewRequest),
            Route(
                "POST",
                GRAPH_PATH + "/statistics",
                self.handle_statistics,
                SubgraphStatistics,
                body_type=SelectionRequest,
            ),
            Route("GET", GRAPH_PATH + "/settings", self.handle_settings, GraphSettings),
            Route("POST", GRAPH_PATH + "/trials", self.handle_trial, TrialResult, body_type=TrialRequest),
            Route(
                "POST", GRAPH_PATH + "/settings-file", self.handle_settings_file, _TOML_TYPE, body_type=ModelSelection
            ),
        ]

    async def handle_status(self, request: web.Request) -> GraphStatusResponse:
        """This worker's counts, lag and live accuracy for the graph."""
        return queries.get_worker_graph_status(self._worker, get_graph_name(request, self._rate_limiters))

    async def handle_explanation(self, request: web.Request, query: _ListQuery) -> Explanation:
        """A node's current prediction and its evidence. 404 if the node is unknown or is not classified."""
        node_id = request.match_info["id"]
        return await self._run_query(request, lambda engine: explain_node(engine, node_id, query.limit))

    async def handle_worth_labelling(self, request: web.Request, query: _ListQuery) -> list[Suggestion]:
        """The unlabelled nodes whose labels would be most informative, in descending order."""
        return await self._run_query(request, lambda engine: suggest_nodes_to_label(engine, query.limit))

    async def handle_search(self, request: web.Request, query: _SearchQuery) -> SearchResponse:
        """Nodes whose id equals or contains `text`."""
        return await self._run_query(request, partial(queries.search_nodes, query.text))

    async def handle_details(self, request: web.Request, query: _NodeQuery) -> NodeDetails:
        """A node's type, features and explanation."""
        return await self._run_query(request, partial(queries.get_node_details, query.id))

    async def handle_drawing(self, request: web.Request, body: GraphViewRequest) -> GraphView:
        """A subgraph, with its predictions."""
        return await self._run_query(request, partial(queries.build_graph_view, body))

    async def handle_statistics(self, request: web.Request, body: SelectionRequest) -> SubgraphStatistics:
        """Statistics of the subgraph that `ids` induce."""
        subgraph = await self._run_query(request, partial(queries.extract_selection_subgraph, body.ids))
        async with self._statistics_lock:
            return await asyncio.to_thread(compute_subgraph_statistics, subgraph)

    async def handle_settings(self, request: web.Request) -> GraphSettings:
        """The settings that production runs with."""
        get_graph_name(request, self._rate_limiters)
        return self._settings

    async def handle_trial(self, request: web.Request, body: TrialRequest) -> web.Response:
        """Fits a model on a copy of the graph with some labels hidden. 422 if the trial is invalid or times out."""
        rate_limiter = self._rate_limiters[get_graph_name(request, self._rate_limiters)]
        result_json = await self._trial_executor.run(rate_limiter, body, lambda: request.transport is not None)
        return web.Response(body=result_json, content_type=JSON_MEDIA_TYPE)

    async def handle_settings_file(self, request: web.Request, body: ModelSelection) -> web.Response:
        """The rsm.toml that would run a trial's model in production."""
        get_graph_name(request, self._rate_limiters)
        return web.Response(body=render_settings_file(body, self._settings), content_type=_TOML_TYPE)

    async def _run_query[Result](self, request: web.Request, query: Callable[[Engine], Result]) -> Result:
        return await self._rate_limiters[get_graph_name(request, self._rate_limiters)].run_query(query)
