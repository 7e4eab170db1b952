"""The stored messages as `fit` has left them, for frameworks that send them on by themselves."""

from itertools import chain
from typing import Any

from kcode_session_history.domain.chatend.identifiers import BoxId
from kcode_session_history.domain.chatend.ledger import Ledger
from kcode_session_history.domain.chatend.views.folds import Folds
from kcode_session_history.domain.messages.parts import Item
from kcode_session_history.domain.messages.transcript import Transcript
from kcode_session_history.domain.messages.turn_export import ResponsesExport


def fitted_messages(ledger: Ledger) -> list[tuple[BoxId, Any]]:
    """List the messages with their boxes. They are shared, so copy them before handing them out.

    The summary has the ID of its compaction.
    """
    transcript, fold = ledger.view(Transcript), ledger.view(Folds).current
    mended = _around_stand_ins(transcript)
    messages: list[tuple[BoxId, Any]] = []
    for entry in transcript.with_summary():
        if fold and entry is transcript.summary:
            messages.append((fold.event_id, entry.item))
        elif entry.format:
            messages += ((entry.box_id, item) for item in mended.get(entry.box_id, [entry.item]))
    return messages


def _around_stand_ins(transcript: Transcript) -> dict[BoxId, list[Item]]:
    """Mend the turns in which a Responses item had to become a plain message when it was hidden.

    The API would refuse its other half, or the reasoning that came with it, on their own.
    """
    format, conversation, mended = ResponsesExport.format, transcript.conversation(), {}
    for turn in conversation.turns:
        if any(entry.is_stand_in for entry in chain(turn.reply, turn.after)):
            export = ResponsesExport(conversation, transcript.export(format).turns, turn)
            for entry in chain(turn.reply, turn.after):
                if entry.is_native(format):
                    mended[entry.box_id] = export.items_of(entry)
    return mended
