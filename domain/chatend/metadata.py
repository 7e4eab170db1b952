"""What a log does not say about its session, and replay must be told."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema, to_json

from kcode_session_history.domain.checks import adapter, require_text
from kcode_session_history.domain.errors import InvalidInputError
from kcode_session_history.domain.values import Count, Json, Text, Value, value

FORMAT_VERSION = 1
"""The version of the event envelope."""

_KNOWN_KINDS = (
    "conversation",
    "telegram",
    "telegram_group",
    "self_time",
    "audio_ingress",
    "history_ingress",
)


@dataclass(frozen=True, slots=True)
class SessionKind(Value):
    """One of the six constants, or `SessionKind.other(name)`."""

    name: str
    is_other: bool = False
    _json: Any = field(init=False, repr=False, compare=False)

    CONVERSATION: ClassVar["SessionKind"]
    TELEGRAM: ClassVar["SessionKind"]
    TELEGRAM_GROUP: ClassVar["SessionKind"]
    SELF_TIME: ClassVar["SessionKind"]
    AUDIO_INGRESS: ClassVar["SessionKind"]
    HISTORY_INGRESS: ClassVar["SessionKind"]

    def __post_init__(self) -> None:
        require_text(self.name, "kind")
        if not self.is_other and self.name not in _KNOWN_KINDS:
            raise InvalidInputError(
                f"unknown session kind {self.name!r:.80}; use SessionKind.other(name) for your own"
            )
        object.__setattr__(self, "_json", {"other": self.name} if self.is_other else self.name)

    @classmethod
    def other(cls, name: str) -> "SessionKind":
        """Name a kind of your own."""
        return cls(name, is_other=True)

    @classmethod
    def _from_json(cls, given: Any) -> "SessionKind":
        if isinstance(given, dict) and given.keys() == {"other"}:
            return cls.other(given["other"])
        return given if isinstance(given, cls) else cls(given)

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            cls._from_json,
            core_schema.any_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(attrgetter("_json")),
        )


for _name in _KNOWN_KINDS:
    setattr(SessionKind, _name.upper(), SessionKind(_name))


@value(camel=True)
class SessionMetadata(Value):
    """A session's identity and context size. The ID and the time must match its log's header."""

    session_id: Text
    kind: SessionKind
    created_at: Text
    effective_context_tokens: Count
    channel: Json = None


def read_metadata(stored: object) -> SessionMetadata:
    """Read stored metadata, which may have unknown keys. It may raise `ValidationError`."""
    metadata: SessionMetadata = adapter(SessionMetadata).validate_json(
        to_json(stored), extra="ignore"
    )
    return metadata


_KINDS = {
    "conversation": SessionKind.CONVERSATION,
    "telegram": SessionKind.TELEGRAM,
    "telegram-group": SessionKind.TELEGRAM_GROUP,
    "free-time": SessionKind.SELF_TIME,
    "audio": SessionKind.AUDIO_INGRESS,
    "history-ingress": SessionKind.HISTORY_INGRESS,
}
_TYPES = {kind: session_type for session_type, kind in _KINDS.items()}


def kind_of(session_type: str) -> SessionKind:
    """Give the Chatend kind that a session type stands for."""
    spelt_as_kind = (kind for kind in _TYPES if kind.name == session_type)
    return _KINDS.get(session_type) or next(spelt_as_kind, SessionKind.other(session_type))


def type_of(kind: SessionKind) -> str:
    """Give the session type that a Chatend kind stands for."""
    return _TYPES.get(kind, kind.name)
