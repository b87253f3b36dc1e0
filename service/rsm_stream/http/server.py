"""The HTTP server: authorization, security headers, error responses and the explorer's static files."""

import hmac
import logging
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rsm_stream import explorer, limits
from rsm_stream.errors import RecordTooLargeError, RsmError
from rsm_stream.explanations import NotClassifiedError
from rsm_stream.explorer.trial_executor import TrialExecutor
from rsm_stream.explorer.trial_schema import InvalidTrialError
from rsm_stream.http import routing
from rsm_stream.http.api import EventsPostedCallback, ServiceApi
from rsm_stream.http.query_api import QueryApi
from rsm_stream.http.routing import CLIENT_ERRORS, IS_AUTHORIZED, UNAUTHENTICATED_PATHS, create_error_response
from rsm_stream.settings import GraphSettings, ServiceSettings, is_loopback
from rsm_stream.streaming.worker import Worker

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; worker-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}

_PAGE_DIRECTORY = Path(explorer.__file__).parent / "page"
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}

STATIC_FILES: Mapping[str, Path] = {"/": _PAGE_DIRECTORY / "index.html"} | {
    f"/explorer/{file.relative_to(_PAGE_DIRECTORY).as_posix()}": file
    for file in _PAGE_DIRECTORY.rglob("*.*")
    if file.suffix in _MEDIA_TYPES and file.suffix != ".html"
}

_MAX_REQUEST_LINE_BYTES = 12 * limits.MAX_ID_LENGTH + 1024  # a character is up to four bytes, each percent-encoded

log = logging.getLogger(__name__)
# A malformed request is answered with 400. aiohttp would also log it, quoting the header that holds the token.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], CLIENT_ERRORS)))


def create_auth_middleware(bind_host: str, token: str | None, page_paths: Collection[str] = ()) -> Middleware:
    """Require the bearer token or, if there is none, a same-origin request on loopback.

    Args:
        bind_host: The host on which the server listens.
        token: The `http_token` setting.
        page_paths: Static files, which contain no data and need no token, since the page prompts for it.
    """

    def check_access(request: web.Request) -> web.Response | None:
        is_probe = request.path in UNAUTHENTICATED_PATHS
        if token is not None:
            if is_probe or request.path in page_paths or request[IS_AUTHORIZED]:
                return None
            message = "send the header 'Authorization: Bearer TOKEN', with the service's http_token"
            response = create_error_response(401, message)
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        if not is_loopback(bind_host):
            message = "beyond loopback the API needs a token: set RSM_HTTP_TOKEN"
            return None if is_probe else create_error_response(403, message)
        # The Host check prevents DNS rebinding, and the Origin check prevents cross-site request forgery.
        if not is_loopback(_get_host_name(request)):
            return create_error_response(403, "use 127.0.0.1 or localhost as the host, or set RSM_HTTP_TOKEN")
        if request.headers.get("Origin", f"http://{request.host}") != f"http://{request.host}":
            return create_error_response(403, "pages on other sites cannot use this service")
        return None

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[IS_AUTHORIZED] = is_loopback(bind_host) if token is None else _has_bearer_token(request, token)
        denial = check_access(request)
        response = await handler(request) if denial is None else denial
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return authorize_request


def _has_bearer_token(request: web.Request, token: str) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(errors="replace"), token.encode())


def _get_host_name(request: web.Request) -> str | None:
    try:
        return request.url.host
    except ValueError:
        return None


async def _serve_static_file(request: web.Request) -> web.Response:
    file = STATIC_FILES[request.path]
    return web.Response(body=_read_static_file(file), headers={"Content-Type": _MEDIA_TYPES[file.suffix]})


@cache
def _read_static_file(file: Path) -> bytes:
    """Cached, because a read on another thread would wait several times for the GIL of a busy worker."""
    return file.read_bytes()


@web.middleware
async def _convert_errors_to_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        limit = f"{limits.MAX_REQUEST_BYTES:,} bytes and {limits.MAX_REQUEST_LINE_COUNT:,} lines"
        message = f"a request body is limited to {limit} after decompression; send several requests"
        return create_error_response(413, message)
    except web.HTTPClientError as error:
        return create_error_response(error.status, error.text or error.reason)
    except NotClassifiedError as error:
        return create_error_response(404, str(error))
    except InvalidTrialError as error:
        return create_error_response(422, str(error))
    except RecordTooLargeError as error:
        return create_error_response(413, str(error))
    except RsmError as error:
        return create_error_response(503, str(error))


@asynccontextmanager
async def run_http_server(
    worker: Worker, service: ServiceSettings, settings: GraphSettings, on_posted: EventsPostedCallback | None
) -> AsyncIterator[str]:
    """Serve HTTP for the duration of the context, and yield the base URL.

    Args:
        worker: Owns the graphs that the routes read.
        service: Supplies the address and the token.
        settings: The production settings, which trials override.
        on_posted: Called with the lines of each accepted POST of events.
    """
    url_host, _, port = service.http.rpartition(":")
    if not url_host or not port.isdecimal() or int(port) > 65535:
        raise RsmError(f"--http takes HOST:PORT, such as 127.0.0.1:8000, not {service.http!r}")
    host, trial_executor = url_host.strip("[]"), TrialExecutor(settings)
    middlewares = [create_auth_middleware(host, service.http_token, STATIC_FILES), _convert_errors_to_json]
    application = web.Application(middlewares=middlewares, client_max_size=limits.MAX_REQUEST_BYTES)
    routes = [*ServiceApi(worker, on_posted).get_routes(), *QueryApi(worker, settings, trial_executor).get_routes()]
    application.add_routes(route.to_route_def() for route in routing.add_openapi_route(routes))
    application.add_routes(web.get(path, _serve_static_file) for path in STATIC_FILES)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=log,
        shutdown_timeout=2,
        max_line_size=_MAX_REQUEST_LINE_BYTES,
        auto_decompress=False,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, int(port)).start()
        except OSError as error:
            raise RsmError(f"cannot listen on {service.http}: {error.strerror}. Choose another with --http.") from None
        yield f"http://{url_host}:{runner.addresses[0][1]}"
    finally:
        trial_executor.close()
        await runner.cleanup()
