"""The projection, worked out slowly from the written rules and the events' JSON alone."""

import re
from itertools import chain, count

LOOKALIKES = ("box updated", "earlier boxes", "stale boxes", "current time", "current context size")


def compactions(events):
    """Return the folded boxes, and the compaction whose summary is shown, with its span."""
    folded, stack, callers = {}, [], {}
    for event in events:
        kind, returning = event["kind"], None
        label, value = kind.get("label"), kind.get("value")
        if kind["type"] == "box_retired":
            folded.pop(kind["box_id"], None)
        elif "box_id" in kind:
            returning = kind["box_id"]
        elif kind["type"] == "tool_invoked" and isinstance(kind["arguments"], dict):
            callers[kind.get("invocation_id")] = kind["arguments"].get("boxId")
        elif kind["type"] == "tool_completed" and isinstance(kind["outcome"], dict):
            if "recovered" not in kind["outcome"] and "retired" not in kind["outcome"]:
                returning = callers.get(kind.get("invocation_id"))
        elif label == "box-pinned" and value["pinned"]:
            returning = value["boxId"]
        elif label == "session-history.compaction":
            for number, exchange in enumerate(value["exchanges"]):
                folded |= dict.fromkeys(exchange, (event["id"], number))
            span = [*(stack[-1]["span"] if stack else ()), *chain(*value["exchanges"])]
            stack.append({**value, "id": event["id"], "span": (min(span), max(span))})
        elif label == "session-history.compaction-undone" and stack:
            undone = stack.pop()["id"]
            folded = {box_id: at for box_id, at in folded.items() if at[0] != undone}
        if returning in folded:
            folded = {box_id: at for box_id, at in folded.items() if at != folded[returning]}
        stack = stack if folded else []
    return folded, stack[-1] if stack else None


def summary_of(compaction):
    span, left_out = "boxes {} to {}".format(*compaction["span"]), compaction["left_out"]
    if compaction["summary"]:
        text = f"[Summary of the earlier conversation, {span}]\n{compaction['summary']}"
        text += f"\n[{left_out} earlier message(s) are left out]" * bool(left_out)
    else:
        text = f"[{left_out} earlier message(s), {span}, are left out]" * bool(left_out)
    return text and f"[earlier boxes | folded]\n{escaped(text)}".removesuffix("\n")


def escaped(body):
    lines = []
    for line in body.splitlines(keepends=True):
        bare = re.sub(r"^[\s\\\u200b-\u200f\u2060\ufeff]*", "", line).lower()
        words = re.sub(r"^box\s+", "box ", bare[1:].lstrip())
        looks_like = words.startswith(LOOKALIKES) or re.match(r"box \d", words)
        lines.append("\\" + line if bare.startswith("[") and looks_like else line)
    return "".join(lines)


def fold(events):
    """Return the boxes, each occurrence in order, and the layouts."""
    boxes, occurrences, layouts = {}, [], {}
    for event in events:
        kind = event["kind"]
        if kind["type"] == "tool_layout_changed":
            layouts[kind["tool_instance"]] = kind["box_ids"]
        if "box_id" not in kind:
            continue
        box = boxes.setdefault(kind["box_id"], {"id": kind["box_id"], "time": event["recordedAt"]})
        match kind["type"]:
            case "box_created":
                box.update(kind, shown="hydrated", stale=False, active=True)
            case "canonical_updated":
                box.update(content=kind["content"], stale=box["shown"] != "hydrated")
            case "box_renamed":
                box.update(name=kind["name"])
            case "box_dehydrated":
                box.update(shown="dehydrated", stale=False, by_fit=kind.get("by_fit"))
            case "box_summarized":
                box.update(shown="summarized", stale=False, summary=kind["text"])
            case "box_rehydrated":
                box.update(shown="hydrated", stale=False)
            case "box_retired":
                box.update(active=False)
        box["last"] = event["id"]
        occurrences.append((event["id"], box))
    return boxes, occurrences, layouts


def text_of(box):
    header = [f"box {box['id']}", box["name"]]
    header += [box["time"]] * (box["owner"]["kind"] in ("user", "kennedy"))
    header += [box["shown"]] + ["stale"] * box["stale"]
    if box["shown"] == "dehydrated" and box["by_fit"]:
        body = f"[hidden to save room: box {box['id']}]"
    elif box["shown"] == "dehydrated":
        body = f"[hidden; rehydrate box {box['id']} to read it]"
    elif box["shown"] == "summarized":
        body = box["summary"]
    else:
        body = box["content"]["text"]
        for name in box["content"]["objects"]:
            body += ("\n" if body and not body.endswith("\n") else "") + f"Object provided: {name}"
    return f"[{' | '.join(header)}]\n{escaped(body)}".removesuffix("\n")


def quarter(size):
    return (size + 3) // 4


def estimate(kinds, size):
    anchors = [kind for kind in kinds if kind.get("input_tokens") is not None]
    if not anchors:
        return quarter(size)
    anchor = anchors[-1]
    if "context_bytes" in anchor:
        return max(0, anchor["input_tokens"] + int((size - anchor["context_bytes"]) / 4))
    candidates = [anchor["raw_context_tokens"]]
    for kind in reversed(kinds):
        if (
            kind["type"] == "inference_submitted"
            and kind["manifest_hash"] == anchor["manifest_hash"]
        ):
            candidates += [kind["raw_estimated_input_tokens"], kind["estimated_input_tokens"]]
    for then in candidates:
        if then is not None:
            return max(0, anchor["input_tokens"] + quarter(size) - then)
    return quarter(size)


def project(state, now, hydrate=False):
    """Return the items as (event, box, marker, stale, tokens, text), the text, and its estimate."""
    boxes, occurrences, layouts = fold(state["events"])
    if hydrate:
        for box in boxes.values():
            box.update(shown="hydrated", stale=False)
    folded, compaction = compactions(state["events"])
    items, place = [], compaction["span"][1] if compaction else 0
    for event_id, box in occurrences:
        marker = event_id != box["last"]
        if event_id == place and (text := summary_of(compaction)):
            own_id = compaction["id"]
            items.append((own_id, own_id, False, False, quarter(len(text.encode())), text))
        if box["id"] in folded or (marker and event_id <= place):
            continue
        if marker or box["active"]:
            text = "[box updated]" if marker else text_of(box)
            stale = box["stale"] and not marker
            items.append((event_id, box["id"], marker, stale, quarter(len(text.encode())), text))
    for _, layout in sorted(layouts.items()):
        moving = [item for box_id in layout for item in items if item[1:3] == (box_id, False)]
        first = min(map(items.index, moving), default=0)
        items = [item for item in items if item not in moving]
        items[first:first] = moving

    metadata = state["metadata"]
    percent = 100 if metadata["kind"] in ("history_ingress", "audio_ingress") else 70
    shown = [box for box_id, box in sorted(boxes.items()) if box["active"] and box_id not in folded]
    stale = [str(box["id"]) for box in shown if box["stale"]]

    def whole(number):
        return "".join(item[-1] + "\n\n" for item in items) + (
            f"[stale boxes: {', '.join(stale) or 'none'}]\n[current time: {now}]\n"
            f"[current context size: {number} | "
            f"max context size: {metadata['effectiveContextTokens'] * percent // 100}]"
        )

    kinds = [event["kind"] for event in state["events"]]
    for digits in count(1):
        tokens = estimate(kinds, len(whole("0" * digits).encode()))
        if len(str(tokens)) == digits:
            break
    return items, whole(tokens), tokens
