"""The values that describe a box: who owns it, what it holds, and how it is shown."""

from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, core_schema

from kcode_session_history.domain.checks import check_storable, coerce, require_text
from kcode_session_history.domain.json_values import same_json
from kcode_session_history.domain.values import (
    NOTHING,
    Count,
    Flag,
    Items,
    Json,
    Text,
    Value,
    omitted_when,
    unchecked,
    value,
)

Shown: TypeAlias = Literal["hydrated", "dehydrated", "summarized"]


@value()
class BoxOwner(Value):
    """One of the four constants, or `BoxOwner.tool(instance, slot)`."""

    kind: Literal["user", "kennedy", "controller", "system", "tool"]
    tool_instance: Text | None = omitted_when(None)
    slot: Text | None = omitted_when(None)

    USER: ClassVar["BoxOwner"]
    AGENT: ClassVar["BoxOwner"]
    KENNEDY: ClassVar["BoxOwner"]
    """The specification's name for `AGENT`."""
    CONTROLLER: ClassVar["BoxOwner"]
    SYSTEM: ClassVar["BoxOwner"]

    def __post_init__(self) -> None:
        if not (self.kind != "tool") == (self.tool_instance is None) == (self.slot is None):
            raise ValueError("a tool owner, and no other, has a tool_instance and a slot")

    @classmethod
    def tool(cls, instance: str, slot: str) -> "BoxOwner":
        """Own a box as one slot of a stateful tool."""
        return cls("tool", instance, slot)


BoxOwner.USER = BoxOwner("user")
BoxOwner.AGENT = BoxOwner.KENNEDY = BoxOwner("kennedy")
BoxOwner.CONTROLLER = BoxOwner("controller")
BoxOwner.SYSTEM = BoxOwner("system")

_CONSTANT_OWNERS = {
    owner.kind: owner
    for owner in (BoxOwner.USER, BoxOwner.KENNEDY, BoxOwner.CONTROLLER, BoxOwner.SYSTEM)
}


def _shared_owner(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Read a stored owner as Rust does: only a tool has fields. The others share four objects."""
    owner = handler(source)
    kind = core_schema.no_info_after_validator_function(
        itemgetter("kind"), core_schema.any_schema()
    )
    constant = core_schema.no_info_after_validator_function(_CONSTANT_OWNERS.__getitem__, kind)
    choices = {**dict.fromkeys(_CONSTANT_OWNERS, constant), "tool": owner}
    return core_schema.json_or_python_schema(
        json_schema=core_schema.tagged_union_schema(choices, "kind"),
        python_schema=owner,
        serialization=core_schema.simple_ser_schema("any"),
    )


Owner = Annotated[BoxOwner, GetPydanticSchema(_shared_owner)]


@value()
class BoxContent(Value):
    """Text, the IDs of attached objects, and metadata that the model never sees."""

    text: Text = ""
    objects: Items[Text] = Field(default_factory=lambda: NOTHING)
    metadata: Json = None

    def same_as(self, other: "BoxContent") -> bool:
        """Compare as stored JSON, where `1`, `1.0` and `true` differ."""
        return (
            self.text == other.text
            and self.objects == other.objects
            and same_json(self.metadata, other.metadata)
        )


trusted_content = unchecked(BoxContent)


def as_content(given: BoxContent | str) -> BoxContent:
    """Take content that can be stored, or text that stands for it."""
    if isinstance(given, str):
        return trusted_content(require_text(given, "content.text"), NOTHING, None)
    content = coerce(BoxContent, given)
    check_storable(content, "content.")
    return content


def _content_or_text(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    content = handler(source)
    return core_schema.json_or_python_schema(
        json_schema=content,
        python_schema=core_schema.no_info_before_validator_function(
            lambda given: {"text": given} if isinstance(given, str) else given, content
        ),
    )


if TYPE_CHECKING:

    class Content:
        """Tells type checkers that a field takes a `str` too, and always holds a `BoxContent`."""

        def __get__(self, instance: object, owner: type) -> BoxContent: ...
        def __set__(self, instance: object, value: BoxContent | str) -> None: ...
else:
    Content = Annotated[BoxContent, GetPydanticSchema(_content_or_text)]


@value()
class BoxRepresentation(Value):
    """How a box should be shown: `HYDRATED`, `DEHYDRATED` or `summarized(text)`."""

    kind: Shown
    text: Text | None = omitted_when(None)

    HYDRATED: ClassVar["BoxRepresentation"]
    DEHYDRATED: ClassVar["BoxRepresentation"]

    def __post_init__(self) -> None:
        if (self.kind == "summarized") == (self.text is None):
            raise ValueError("a summarized representation, and no other, has a text")

    @classmethod
    def summarized(cls, text: str) -> "BoxRepresentation":
        """Show a summary in place of the content."""
        return cls("summarized", text)


BoxRepresentation.HYDRATED = BoxRepresentation("hydrated")
BoxRepresentation.DEHYDRATED = BoxRepresentation("dehydrated")


@value()
class Hydrated(Value):
    """The box shows its canonical content."""

    canonical_event: Count
    kind: Literal["hydrated"] = "hydrated"


@value()
class Dehydrated(Value):
    """The box shows one line that says how to get its content back."""

    based_on: Count
    kind: Literal["dehydrated"] = "dehydrated"


@value()
class Summarized(Value):
    """The box shows a summary of the content that it had at `based_on`."""

    based_on: Count
    text: Text
    kind: Literal["summarized"] = "summarized"


Representation: TypeAlias = Hydrated | Dehydrated | Summarized
"""How a box is shown now."""


@value(camel=True)
class CanonicalRevision(Value):
    """A box's whole content, and the event that set it."""

    event_id: Count
    content: Content


@value(camel=True)
class BoxState(Value):
    """A snapshot of one box."""

    id: Count
    name: Text
    owner: BoxOwner
    created_at: Count
    canonical: CanonicalRevision
    representation: Representation
    occurrence_events: Items[Count]
    active: Flag

    @property
    def stale(self) -> bool:
        """Whether the content has changed since the box was dehydrated or summarized."""
        shown = self.representation
        return not isinstance(shown, Hydrated) and shown.based_on != self.canonical.event_id
