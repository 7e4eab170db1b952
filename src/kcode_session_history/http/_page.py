"""Bundles the inspector's files into one page, whose security policy lets nothing else run."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template

from fastapi.responses import HTMLResponse

from kcode_session_history.http._answers import HEADERS

_SCRIPTS = ("common", "diagram", "plot", "timeline", "session", "sessions", "main")


def page() -> HTMLResponse:
    """Return the inspector's page."""
    html, policy = _assembled()
    headers = {**HEADERS, "Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
    return HTMLResponse(html, headers=headers)


@cache
def _assembled() -> tuple[str, str]:
    style = _read("style.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # Allow by hash, not by origin: uploads, which may be scripts, come from this origin too.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return Template(_read("index.html")).substitute(style=style, script=script), policy


def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
