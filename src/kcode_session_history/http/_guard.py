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
from kcode_session_history.http._answers import answer, refusal

_NAME = r"\[[0-9a-f:.]+\]|[a-z0-9._-]+"
_HOST = re.compile(rf"({_NAME})(?::[0-9]+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}")
_TOKEN = re.compile(r"[!-~]+")
_READS = ("GET", "HEAD", "OPTIONS")
_PROXY_HEADER = re.compile(r"forwarded|via|x-forwarded-.*|.*-(real|client|connecting)-ip")
_SIGN_IN = "/inspector/sign-in"


class Policy:
    """The rules on peers, host names, origins and the token."""

    def __init__(
        self,
        *,
        token: str | None,
        allow_anonymous: bool,
        sign_in_code: str | None,
        hosts: Iterable[str],
        origins: Iterable[str],
    ) -> None:
        if not isinstance(allow_anonymous, bool):
            raise InvalidInputError("allow_anonymous must be True or False")
        if token is None and not allow_anonymous:
            raise InvalidInputError(
                "pass a token, or allow_anonymous=True to let every user of this machine in"
            )
        if allow_anonymous and (token, sign_in_code) != (None, None):
            raise InvalidInputError("anonymous access cannot be combined with a token or a sign-in")
        self._token = _require_secret(token, "token")
        self._sign_in_code = _require_secret(sign_in_code, "sign_in_code")
        if token is not None and sign_in_code == token:
            raise InvalidInputError("the sign_in_code must differ from the token")
        names = _require_matching(hosts, "allowed_hosts", re.compile(_NAME), "history.example.com")
        self._hosts = {"localhost", *names}
        self.origins = _require_matching(
            origins, "allowed_origins", _ORIGIN, "https://app.example.com"
        )

    def intercept(self, scope: Scope) -> Response | None:
        """Return the response to a rejected request or a sign-in, or `None` to let it through."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        own, peer = ((scope.get(end) or [""])[0] for end in ("server", "client"))
        if self._token is None:
            if any(map(_is_remote, (own, peer))):
                return refusal(403, "without a bearer token, this server answers only on loopback")
            if any(map(_PROXY_HEADER.fullmatch, headers)):
                return refusal(403, "without a bearer token, this server answers no proxy")
        if not self._is_allowed_host(host, own):
            return refusal(403, "the Host is not one of this server's allowed hosts")
        if scope["method"] not in _READS and not self._may_write(headers.get("origin"), host):
            return refusal(403, "the Origin is not one of this server's allowed origins")
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if (scope["method"], path) == ("POST", _SIGN_IN) and _presents(headers, self._sign_in_code):
            self._sign_in_code = None  # A browser's history keeps the code, so it works only once.
            return answer({"token": self._token})
        # The page needs no token: it holds no data, and it is what prompts for the token.
        if self._token is None or path == "/" or _presents(headers, self._token):
            return None
        return refusal(401, "a valid bearer token is needed", {"WWW-Authenticate": "Bearer"})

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


class RequestGuard:
    """Applies a policy before anything else sees a request."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._policy.intercept(scope) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send)


def is_loopback(address: str) -> bool:
    """Return whether text is an IP address that only this machine can reach."""
    parsed = _ip(address)
    return parsed is not None and parsed.is_loopback


def _require_secret(given: str | None, field: str) -> str | None:
    if given is not None and not _TOKEN.fullmatch(require_text(given, field)):
        raise InvalidInputError(f"the {field} must be printable ASCII, without spaces, not empty")
    return given


def _presents(headers: Headers, secret: str | None) -> bool:
    """Return whether a request has a secret as its bearer token."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = secret is not None and compare_digest(given.strip().encode(), secret.encode())
    return matches and scheme.lower() == "bearer"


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
