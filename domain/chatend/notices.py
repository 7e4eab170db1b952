"""What the model is told about the parts that it no longer sees.

A notice gives box IDs, which the recall tool takes. It never names that tool or any other, because
the model may not have it.
"""

import re

from kcode_session_history.domain.chatend.identifiers import BoxId

_CUT = re.compile(r"\[(\d{1,12}) characters of box (\d+) are left out here\]")


def hidden(box_id: BoxId) -> str:
    """Return what stands in place of a hidden box."""
    return f"[hidden to save room: box {box_id}]"


def cut(text: str, length: int, box_id: BoxId | None = None) -> str:
    """Keep about `length` characters of a text's head and tail, and say what is left out."""
    if len(text) <= length:
        return text
    head, tail = text[: length - length // 2], text[len(text) - length // 2 :]
    source = f" of box {box_id}" if box_id else ""
    shorter = f"{head}\n[{len(text) - length} characters{source} are left out here]\n{tail}"
    return shorter if len(shorter) < len(text) else text


def cut_counts(body: str, box_id: BoxId) -> list[int]:
    """Return how many characters each of a box's notices in a text says are left out."""
    return [int(count) for count, source in _CUT.findall(body) if source == str(box_id)]


def summary(text: str, left_out: int, first: BoxId, last: BoxId) -> str:
    """Return what stands in place of the folded boxes. It is empty if there was no room for it."""
    lines = (
        [f"[Summary of the earlier conversation, boxes {first} to {last}]", text] if text else []
    )
    if left_out:
        where = "" if text else f", boxes {first} to {last},"
        lines.append(f"[{left_out} earlier message(s){where} are left out]")
    return "\n".join(lines)
