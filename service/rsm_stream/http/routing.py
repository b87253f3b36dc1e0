"""Route declarations, and what derives from them: request decoding, response encoding and the OpenAPI document."""

import asyncio
import inspect
import zlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from compression import zstd
from dataclasses import KW_ONLY, dataclass
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from rsm_stream import limits
from rsm_stream.models import registry

Schema = dict[str, Any]

GRAPH_PATH = "/v1/graphs/{graph}"
JSON_MEDIA_TYPE = "application/json"
_PATH_PARAMETERS = {"graph": "The graph's name.", "id": "A node's id, percent-encoded."}
UNAUTHENTICATED_PATHS = frozenset({"/healthz", "/readyz"})  # probes, which give an unauthorized caller only the status
IS_AUTHORIZED = web.RequestKey("is_authorized", bool)

CLIENT_ERRORS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)
_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate", "zstd")
_BODY_TIMEOUT_S = 60
_CHUNK_BYTES = 4096  # the end of each member copies the rest of its chunk


def check_content_length(request: web.Request) -> None:
    if (request.content_length or 0) > limits.MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(limits.MAX_REQUEST_BYTES)


async def read_body(request: web.Request) -> bytes:
    """Read and decompress the complete body of `request`, within `limits.MAX_REQUEST_BYTES`.

    aiohttp's own decompression is off. It accepts a truncated gzip or zstd stream, and it decompresses the rest of a
    rejected body on the event loop.
    """
    check_content_length(request)
    encoding = ", ".join(request.headers.getall("Content-Encoding", ())).lower() or "identity"
    if encoding not in _ENCODINGS:
        raise web.HTTPUnsupportedMediaType(text=f"Content-Encoding {encoding!a} is not one of {', '.join(_ENCODINGS)}")
    try:
        body = await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    except CLIENT_ERRORS:
        raise web.HTTPBadRequest(text="the body is truncated, or its chunked encoding is malformed") from None
    if encoding == "identity":
        return body
    try:
        return await asyncio.to_thread(_decompress_body, body, encoding)
    except (EOFError, zlib.error, zstd.ZstdError) as error:
        raise web.HTTPBadRequest(text=f"the body is not valid {encoding} data: {error}") from None


def _decompress_body(body: bytes, encoding: str) -> bytes:
    """Concatenate the members of `body`. Every input byte must belong to a complete member."""
    output, decompressor = bytearray(), None
    for offset in range(0, len(body), _CHUNK_BYTES):
        chunk = body[offset : offset + _CHUNK_BYTES]
        while chunk:
            if decompressor is None or decompressor.eof:
                decompressor = _create_decompressor(encoding, body[0])
            output += decompressor.decompress(chunk, limits.MAX_REQUEST_BYTES + 1 - len(output))
            if len(output) > limits.MAX_REQUEST_BYTES:
                raise web.HTTPRequestEntityTooLarge(limits.MAX_REQUEST_BYTES)
            chunk = decompressor.unused_data
    if decompressor is None or not decompressor.eof:
        raise EOFError(f"it is truncated after {len(body):,} bytes")
    return bytes(output)


def _create_decompressor(encoding: str, first_byte: int) -> zlib._Decompress | zstd.ZstdDecompressor:
    if encoding == "zstd":
        return zstd.ZstdDecompressor()
    if encoding == "deflate":
        # Some clients omit the RFC 1950 header, whose low four bits are the compression method.
        return zlib.decompressobj(zlib.MAX_WBITS if first_byte & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS)
    return zlib.decompressobj(16 + zlib.MAX_WBITS)


class ErrorResponse(Struct):
    error: str


@dataclass(frozen=True)
class Route:
    """`handler` takes the request, then the validated query or body. It returns a `response_type` or a response."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    response_type: Any  # a JSON type, or the media type of a non-JSON response
    _: KW_ONLY
    query_type: type[Struct] | None = None
    body_type: type[Struct] | str | None = None  # for a media type, the handler reads the body itself
    status_codes: tuple[int, ...] = (200,)  # the statuses whose body is a `response_type`

    def to_route_def(self) -> web.RouteDef:
        return web.RouteDef(self.method, self.path.replace("{id}", "{id:[^/]+}"), self._handle, {})

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        arguments = []
        try:
            if self.query_type is not None:
                arguments.append(msgspec.convert(dict(request.query), self.query_type, strict=False))
            if isinstance(self.body_type, type):
                arguments.append(msgspec.json.decode(await read_body(request), type=self.body_type))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        result = await self.handler(request, *arguments)
        return result if isinstance(result, web.StreamResponse) else create_json_response(result)


def get_graph_name(request: web.Request, graph_names: Collection[str]) -> str:
    if (graph := request.match_info["graph"]) not in graph_names:
        raise web.HTTPNotFound(text=f"this worker does not serve a graph named {graph!r}")
    return graph


def create_json_response(payload: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), status=status, content_type=JSON_MEDIA_TYPE)


def create_error_response(status: int, message: str) -> web.Response:
    return create_json_response(ErrorResponse(message), status)


def add_openapi_route(routes: Sequence[Route]) -> list[Route]:
    """Return `routes` and the route /openapi.json, which describes all of them."""

    async def handle_openapi(_request: web.Request) -> Schema:
        """This description."""
        return _build_openapi_document(all_routes)

    all_routes = [*routes, Route("GET", "/openapi.json", handle_openapi, Schema)]
    return all_routes


def _build_openapi_document(routes: Sequence[Route]) -> Schema:
    types = [ErrorResponse, *(route.body_type for route in routes), *(route.response_type for route in routes)]
    json_types = [type_ for type_ in types if type_ is not None and not isinstance(type_, str)]
    references, components = msgspec.json.schema_components(json_types, ref_template="#/components/schemas/{name}")
    components["GraphSettings"]["properties"]["model"]["enum"] = registry.get_streaming_model_names()
    schemas = dict(zip(json_types, references, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _describe_operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "rsm-stream", "version": version("rsm-stream")},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe_operation(route: Route, schemas: dict[Any, Schema]) -> Schema:
    def describe_content(content_type: Any) -> Schema:
        if isinstance(content_type, str):
            return {content_type: {"schema": {"type": "string"}}}
        return {JSON_MEDIA_TYPE: {"schema": schemas[content_type]}}

    responses = {
        str(status): {"description": HTTPStatus(status).phrase, "content": describe_content(route.response_type)}
        for status in route.status_codes
    }
    operation: Schema = {
        "operationId": route.handler.__name__.removeprefix("handle_"),
        "description": inspect.getdoc(route.handler),
        "parameters": _describe_parameters(route),
        "responses": responses | {"default": {"description": "An error.", "content": describe_content(ErrorResponse)}},
    }
    if route.body_type is not None:
        operation["requestBody"] = {"required": True, "content": describe_content(route.body_type)}
    return operation | ({"security": []} if route.path in UNAUTHENTICATED_PATHS else {})


def _describe_parameters(route: Route) -> list[Schema]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "description": description}
        for name, description in _PATH_PARAMETERS.items()
        if f"{{{name}}}" in route.path
    ]
    if route.query_type is not None:
        query = msgspec.json.schema_components([route.query_type])[1][route.query_type.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    return parameters
