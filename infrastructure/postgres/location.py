"""Parses a `postgresql://` URL. Errors never quote it, because it may hold a password."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from kcode_session_history.domain.errors import InvalidInputError

# Strict about "@", or libpq would take a part of the password for the host, and print it.
_URL = re.compile(r"\w+://(?P<server>(?:[^@/?]*@)?[^@?]*)(?:\?(?P<query>[^@]*))?")
_SCHEMA = re.compile(r"(?!pg_)[A-Za-z0-9_-]{1,63}")
_MALFORMED = (
    "the PostgreSQL URL is malformed, or has a parameter that libpq does not know; "
    "in a user name, a password or a value, percent-encode each of @ / ? & = % and space"
)

_OUR_DEFAULTS = {"schema": "session_history", "pool_size": "10"}
_LIBPQ_DEFAULTS = {
    # A call to a server that has vanished fails after 25 s, not after the system's two hours.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}


@dataclass(frozen=True, slots=True)
class Location:
    """Where a store is. `parameters` are libpq's: all of the URL but `schema` and `pool_size`."""

    schema: str
    pool_size: int
    parameters: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        match = _URL.fullmatch(url.strip())
        if match is None:
            raise InvalidInputError(_MALFORMED)
        ours, theirs = dict(_OUR_DEFAULTS), []
        for parameter in filter(None, (match["query"] or "").split("&")):
            name, _, value = parameter.partition("=")
            if name in ours:
                ours[name] = unquote(value)
            else:
                theirs.append(parameter)
        if not _SCHEMA.fullmatch(ours["schema"]):
            raise InvalidInputError(
                "schema must be 1-63 ASCII letters, digits, '-' or '_', and not start with 'pg_'"
            )
        if not re.fullmatch(r"[1-9][0-9]{0,3}", ours["pool_size"]):
            raise InvalidInputError("pool_size must be a whole number from 1 to 9999")
        try:
            given = conninfo_to_dict(f"postgresql://{match['server']}?{'&'.join(theirs)}")
        except (psycopg.Error, UnicodeError):
            raise InvalidInputError(_MALFORMED) from None
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "5")}
        parameters = {**_LIBPQ_DEFAULTS, **timeout, **given, "client_encoding": "UTF8"}
        return cls(ours["schema"], int(ours["pool_size"]), parameters)
