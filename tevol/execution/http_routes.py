"""Restrict Dask's HTTP servers, which have no authentication, to an allowlist of routes.

The allowed routes show counts, timings, task names and resource use. Among the others:

- `/hardware` runs benchmarks on the workers, and `/api/v1` can retire them.
- `/proxy` and `/jupyter` forward requests and run code.
- `/info`, `/exceptions`, `/events`, `/eventstream` and `/profile` show logs, exception messages,
  call stacks and source lines, any of which can contain a credential.

This module is pickled by value, so it must not import tevol.
"""

import re
from typing import Any

from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler

WORKER_ROUTES = r"/health"
SCHEDULER_ROUTES = (
    r"/|/health|/favicon\.ico"
    r"|/tevol(\.json|/[\w/]+\.(js|json))?"
    r"|/(status|workers|tasks|system)(/ws)?"
    r"|/statics?(/\w[\w.-]*)+"
)


class _ForbiddenHandler(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("tevol disables this route, because the dashboard has no authentication.\n")


def restrict_routes(server: Any, allowed_pattern: str) -> None:
    """Make a scheduler or worker answer 403 to every path that `allowed_pattern` does not match."""
    application = server.http_application
    find_unrestricted_handler = application.find_handler

    def find_handler(request: HTTPServerRequest, **kwargs: Any) -> Any:
        if request.method in ("GET", "HEAD") and re.fullmatch(allowed_pattern, request.path):
            return find_unrestricted_handler(request, **kwargs)
        return application.get_handler_delegate(request, _ForbiddenHandler)

    application.find_handler = find_handler
