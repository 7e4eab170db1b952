"""What a message holds, in terms that every format shares.

A part remembers its path in the message, so that text can be cut out and put back, and a call
taken out, by code that knows no format.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Item: TypeAlias = dict[str, Any]
Path: TypeAlias = tuple[str | int, ...]


@dataclass(slots=True)
class Text:
    """Words that a person or the model wrote."""

    text: str
    path: Path = ()


@dataclass(slots=True)
class Media:
    """An image, a file or a sound: a URL, base64 data, or neither if the provider keeps it."""

    kind: str
    url: str = ""
    media_type: str = ""
    data: str = ""
    name: str = ""

    @property
    def address(self) -> str:
        """The URL, or the data as one."""
        return f"data:{self.media_type};base64,{self.data}" if self.data else self.url


@dataclass(slots=True)
class Call:
    """A tool call. One without `arguments` is of a kind that only its own format has."""

    id: str
    name: str
    path: Path
    arguments: str | Item | None = None
    arguments_path: Path = ()
    freeform: bool = False

    @property
    def portable(self) -> bool:
        """Whether every format can say it."""
        return self.arguments is not None

    def arguments_text(self) -> str:
        """Give the arguments as JSON text."""
        if isinstance(self.arguments, str) and not self.freeform:
            return self.arguments
        return json_text(self.arguments_object())

    def arguments_object(self) -> Item:
        """Give the arguments as an object. What is no JSON object goes under `input`."""
        if not isinstance(self.arguments, str):
            return self.arguments or {}
        parsed = None if self.freeform else parse_object(self.arguments or "{}")
        return {"input": self.arguments} if parsed is None else parsed


@dataclass(slots=True)
class Result:
    """What a tool call gave."""

    id: str
    path: Path
    parts: Sequence["Part"] = ()
    ok: bool = True
    portable: bool = True


@dataclass(slots=True)
class Other:
    """Anything that only its own format has, such as signed reasoning."""

    label: str


Part: TypeAlias = Text | Media | Call | Result | Other
REASONING = Other("reasoning")


@dataclass(slots=True)
class Reading:
    """A message's role (`system`, `developer`, `user`, `assistant` or `tool`) and its parts."""

    role: str
    parts: Sequence[Part]


ROLES = ("system", "developer", "user", "assistant")


def json_text(value: object) -> str:
    """Spell a JSON value compactly and exactly."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


def parse_object(text: str) -> Item | None:
    """Read a JSON object that could be sent again, or give `None`."""
    try:
        parsed = json.loads(text)
        json_text(parsed).encode()  # refuses NaN and lone surrogates
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def media_at(kind: str, url: object, name: object = None) -> Media:
    """Describe media from a field that may hold a URL or a `data:` URL."""
    media = Media(kind, name=name if isinstance(name, str) else "")
    if isinstance(url, str):
        head, found, data = url.partition(";base64,")
        if found and head.startswith("data:"):
            media.media_type, media.data = head.removeprefix("data:"), data
        else:
            media.url = url
    return media


def unknown(value: object) -> Other:
    """Name a part or an item by its type."""
    kind = value.get("type") if isinstance(value, dict) else None
    return Other(kind if isinstance(kind, str) else "item")


def flattened(parts: Iterable[Part]) -> Iterator[Part]:
    """Go through parts, and through those inside each result."""
    for part in parts:
        yield part
        if type(part) is Result:
            yield from part.parts


def words(part: Part) -> str:
    """Give a part as text, for a place that takes nothing else. Media is only named."""
    if isinstance(part, Media):
        return f"[{part.kind}]"
    return part.text if isinstance(part, Text) else ""


def all_words(parts: Iterable[Part]) -> str:
    """Give several parts as one text."""
    return "\n".join(filter(None, map(words, parts)))


def text_or_blocks(blocks: list[Item]) -> str | list[Item]:
    """Give content in its plainest form: a lone text block is just its text."""
    if len(blocks) == 1 and "text" in blocks[0]:
        return str(blocks[0]["text"])
    return blocks or ""


def holder(item: Any, path: Sequence[str | int]) -> Any:
    """Find the container in which a path ends."""
    for step in path[:-1]:
        item = item[step]
    return item


def replaced(value: Any, path: Path, new: object) -> Any:
    """Give a JSON value with something else at a path. All that is off the path is shared."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy
