"""The projection, worked out slowly from the written rules and the events' JSON alone."""

from itertools import count


def fold(events):
    """Give the boxes, each occurrence in order, and the layouts."""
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
                box.update(shown="dehydrated", stale=False)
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
    text = f"[{' | '.join(header)}]\n"
    if box["shown"] == "dehydrated":
        text += f"[hidden; rehydrate box {box['id']} to read it]"
    elif box["shown"] == "summarized":
        text += box["summary"]
    else:
        text += box["content"]["text"]
        for name in box["content"]["objects"]:
            text += ("" if text.endswith("\n") else "\n") + f"Object provided: {name}"
    return text.removesuffix("\n")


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
    """Give the items as (event, box, marker, stale, tokens, text), the text, and its estimate."""
    boxes, occurrences, layouts = fold(state["events"])
    if hydrate:
        for box in boxes.values():
            box.update(shown="hydrated", stale=False)
    items = []
    for event_id, box in occurrences:
        marker = event_id != box["last"]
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
    stale = [str(box_id) for box_id, box in sorted(boxes.items()) if box["active"] and box["stale"]]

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
