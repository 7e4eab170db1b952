"""What completion archives beside the log: the control records and the objects' descriptions."""

from pydantic import ValidationError

from kcode_session_history.application.ports import Archive
from kcode_session_history.domain.checks import describe
from kcode_session_history.domain.control.records import (
    CamelRecord,
    CompletionReceipt,
    SessionCommand,
    SessionRecord,
    StopRequest,
)
from kcode_session_history.domain.errors import CorruptionError
from kcode_session_history.domain.values import Count, Text


class ArchivedObject(CamelRecord):
    """What an archived object was."""

    file_name: Text
    media_type: Text
    size: Count


class FinalRecords(CamelRecord):
    """A completed session's control state. `other_records` are journal lines of unknown kinds."""

    lifecycle: SessionRecord
    commands: list[SessionCommand]
    stops: list[StopRequest]
    other_records: list[Text]
    objects: dict[str, ArchivedObject]


def read_final_records(archive: Archive, receipt: CompletionReceipt) -> FinalRecords | None:
    """Read them back. A session that went to a caller's own archive has none."""
    if receipt.control_object_id is None:
        return None
    try:
        return FinalRecords.model_validate_json(b"".join(archive.read(receipt.control_object_id)))
    except ValidationError as error:
        raise CorruptionError(f"the archived control records are bad: {describe(error)}") from None
