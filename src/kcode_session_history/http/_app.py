"""The application that stands alone: the routes and the inspector, behind a guard."""

from collections.abc import Iterable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kcode_session_history import __version__
from kcode_session_history.http._answers import answer, refusal
from kcode_session_history.http._guard import Policy, RequestGuard
from kcode_session_history.http._inspector import create_inspector
from kcode_session_history.http._router import create_router
from kcode_session_history.wiring import SessionHistory


def create_app(
    history: SessionHistory,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    **settings: int,
) -> FastAPI:
    """Make an application with the routes and the inspector. `settings` are `create_router`'s.

    Without a bearer `token` it answers only on loopback, wherever its server listens. A `Host`
    must be `localhost`, the server's address or an allowed one. A browser may write only from
    the application's own origin or an allowed one. The history stays the caller's to close.
    """
    policy = Policy(token, allowed_hosts, allowed_origins)
    # FastAPI's own pages load their scripts from elsewhere, and its document may be cached.
    app = FastAPI(
        title="Session history",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _unrouted},
    )
    app.include_router(create_router(history, **settings))
    app.include_router(create_inspector(history), include_in_schema=False)
    app.add_route("/openapi.json", lambda _: answer(app.openapi()), include_in_schema=False)
    app.add_middleware(RequestGuard, policy=policy)
    if policy.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=policy.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
            expose_headers=["Content-Disposition"],
        )
    return app


async def _unrouted(_: Request, error: HTTPException) -> Response:
    return refusal(error.status_code, error.detail, error.headers)
