"""Request bodies. They are read only after authentication, and never past their limit."""

import codecs
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from kcode_session_history.domain.checks import describe
from kcode_session_history.http._answers import RequestRefusedError

IDLE_SECONDS = 60.0

_IdempotencyId = Annotated[str, Field(min_length=1, max_length=255)]


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)


class Start(_Body):
    """A new session."""

    idempotency_id: _IdempotencyId
    started_at: str = Field(json_schema_extra={"format": "date-time"})
    session_type: str = Field(min_length=1)
    duration_minutes: float | None = Field(default=None, gt=0)
    custom_prompt: str | None = None


class Command(_Body):
    """Something for a session to do."""

    idempotency_id: _IdempotencyId
    kind: str = Field(min_length=1)
    payload: Any = None


class Retry(_Body):
    """The version that the client last read and, optionally, a new checkpoint."""

    expected_version: int = Field(ge=0)
    state: dict[str, Any] | None = None


async def body_chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Stream a body. One that declares itself too large is refused before any of it is read."""
    too_large = RequestRefusedError(413, f"the body is over the limit of {limit} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    chunks, size = request.stream(), 0
    while True:
        try:
            with anyio.fail_after(IDLE_SECONDS):
                chunk = await anext(chunks, None)
        except (ClientDisconnect, TimeoutError):
            raise RequestRefusedError(400, "the body stopped before its end") from None
        if chunk is None:
            return
        size += len(chunk)
        if size > limit:
            raise too_large
        yield chunk


def content_options(request: Request, media_type: str) -> dict[bytes, bytes]:
    """Require a body's media type, and return the `Content-Type` parameters."""
    found, options = parse_options_header(request.headers.get("content-type"))
    if found.strip() != media_type.encode():
        raise RequestRefusedError(400, f"the Content-Type must be {media_type}")
    return options


def json_body(model: type[BaseModel], limit: int) -> Any:
    """Declare a JSON body. FastAPI's own are read before authentication, with no size limit."""

    async def read(request: Request) -> BaseModel:
        content_options(request, "application/json")
        data = b"".join([chunk async for chunk in body_chunks(request, limit)])
        try:
            return model.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise RequestRefusedError(400, describe(error)) from None

    return Depends(read)


def documented(schema: dict[str, Any], media_type: str = "application/json") -> dict[str, Any]:
    """Describe a body for the OpenAPI document."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
