"""Access control for the standalone application."""

import re
from collections.abc import Iterable
from hmac import compare_digest
from ipaddress import IPv4Address, IPv6Address, ip_address

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kcode_session_history.domain.checks import require_list, require_text
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.http._answers import refusal

_NAME = r"\[[0-9a-f:.]+\]|[a-z0-9._-]+"
_HOST = re.compile(rf"({_NAME})(?::[0-9]+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}")
_TOKEN = re.compile(r"[!-~]+")
_READS = ("GET", "HEAD", "OPTIONS")


class Policy:
    """The rules on peers, host names, origins and the token."""

    def __init__(self, token: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if token is not None and not _TOKEN.fullmatch(require_text(token, "token")):
            raise InvalidInputError("the token must be printable ASCII, without spaces, not empty")
        self._token = token
        names = _require_matching(hosts, "allowed_hosts", re.compile(_NAME), "history.example.com")
        self._hosts = {"localhost", *names}
        self.origins = _require_matching(
            origins, "allowed_origins", _ORIGIN, "https://app.example.com"
        )

    def objection(self, scope: Scope) -> Response | None:
        """Return the error response if a request must be rejected, or else `None`."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        own, peer = ((scope.get(end) or [""])[0] for end in ("server", "client"))
        if self._token is None and any(map(_is_remote, (own, peer))):
            return refusal(403, "without a bearer token, this server answers only on loopback")
        if not self._is_allowed_host(host, own):
            return refusal(403, "the Host is not one of this server's allowed hosts")
        if scope["method"] not in _READS and not self._may_write(headers.get("origin"), host):
            return refusal(403, "the Origin is not one of this server's allowed origins")
        # The page needs no token: it holds no data, and it is what prompts for the token.
        is_page = scope["path"].removeprefix(scope.get("root_path", "")) == "/"
        if not (is_page or self._has_token(headers.get("authorization", ""))):
            return refusal(401, "a valid bearer token is needed", {"WWW-Authenticate": "Bearer"})
        return None

    def _is_allowed_host(self, host: str, own_address: str) -> bool:
        """Return whether a `Host` header names this server. This blocks DNS rebinding."""
        match = _HOST.fullmatch(host)
        if match is None:
            return False
        address = match[1].strip("[]")
        return match[1] in self._hosts or address == own_address or is_loopback(address)

    def _may_write(self, origin: str | None, host: str) -> bool:
        if origin is None:
            return True  # browsers send one with every write
        return origin.lower() in (f"http://{host}", f"https://{host}", *self.origins)

    def _has_token(self, authorization: str) -> bool:
        if self._token is None:
            return True
        scheme, _, token = authorization.partition(" ")
        matches = compare_digest(token.strip().encode(), self._token.encode())
        return matches and scheme.lower() == "bearer"


class RequestGuard:
    """Applies a policy before anything else sees a request."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._policy.objection(scope) if scope["type"] == "http" else None
        await (objection or self._app)(scope, receive, send)


def is_loopback(address: str) -> bool:
    """Return whether text is an IP address that only this machine can reach."""
    parsed = _ip(address)
    return parsed is not None and parsed.is_loopback


def _is_remote(address: str) -> bool:
    """Return whether an address is a non-loopback IP. Unix sockets and in-process calls are not."""
    parsed = _ip(address)
    return parsed is not None and not parsed.is_loopback


def _ip(address: str) -> IPv4Address | IPv6Address | None:
    try:
        parsed = ip_address(address)
    except ValueError:
        return None
    return (parsed.ipv4_mapped or parsed) if isinstance(parsed, IPv6Address) else parsed


def _require_matching(
    given: Iterable[str], field: str, form: re.Pattern[str], example: str
) -> list[str]:
    values = [require_text(value, field).lower() for value in require_list(given, field)]
    for value in values:
        if not form.fullmatch(value):
            raise InvalidInputError(f"each of {field} must look like {example}, not {value!r:.80}")
    return values
