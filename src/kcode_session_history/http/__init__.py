"""The HTTP adapter: a router for your own application, and a standalone one with an inspector."""

try:
    from kcode_session_history.http._app import create_app
    from kcode_session_history.http._router import create_router
    from kcode_session_history.http._server import Listener
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is missing: install kcode-session-history with its 'http' extra",
        name=error.name,
    ) from error

__all__ = ["Listener", "create_app", "create_router"]
