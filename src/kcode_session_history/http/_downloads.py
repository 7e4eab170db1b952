"""Serves stored bytes as downloads, guarding against script execution and header injection."""

import re
from urllib.parse import quote

from fastapi import Response

from kcode_session_history.application.object_data import ObjectStream
from kcode_session_history.application.ports.blobs import CHUNK_BYTES
from kcode_session_history.http._answers import HEADERS
from kcode_session_history.http._sending import FileAnswer

_MAX_LENGTH = 255
_TOKEN = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
_MEDIA_TYPE = re.compile(rf'{_TOKEN}/{_TOKEN}( *; *{_TOKEN}=({_TOKEN}|"[ !#-\[\]-~]*"))*')
_NOT_IN_A_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f/\\\u202a-\u202e\u2066-\u2069]")
_NOT_PLAIN = re.compile(r'[^ -~]|["%;]')


def download(stream: ObjectStream, media_type: str, file_name: str) -> Response:
    """Build the response for a verified object. A malformed media type is replaced."""
    well_formed = len(media_type) <= _MAX_LENGTH and _MEDIA_TYPE.fullmatch(media_type)
    name = _NOT_IN_A_NAME.sub("_", file_name[-_MAX_LENGTH:])
    plain = _NOT_PLAIN.sub("_", name)
    exact = "" if plain == name else f"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {
        **HEADERS,
        "Content-Type": media_type if well_formed else "application/octet-stream",
        "Content-Length": str(stream.size),
        "Content-Disposition": f'attachment; filename="{plain}"{exact}',
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    if stream.size > CHUNK_BYTES:
        return FileAnswer(stream, 200, headers)
    # Streaming costs a trip to a thread for each chunk, and another for the end.
    return Response(b"".join(stream.chunks()), headers=headers)
