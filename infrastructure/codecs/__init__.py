"""The stored formats. No other code knows their bytes, and no codec does I/O."""

from kcode_session_history.application.ports.mappers import Codecs
from kcode_session_history.infrastructure.codecs.archive_document import ArchiveDocument
from kcode_session_history.infrastructure.codecs.journal_mapper import JournalMapper
from kcode_session_history.infrastructure.codecs.log_mapper import LogMapper
from kcode_session_history.infrastructure.codecs.snapshot_mapper import SnapshotMapper

CODECS = Codecs(LogMapper(), JournalMapper(), ArchiveDocument(), SnapshotMapper())
