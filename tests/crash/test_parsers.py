"""Any bytes give a value or a typed error, in memory that follows their size, not their claims."""

import struct
import tracemalloc
from contextlib import contextmanager, suppress
from hashlib import sha256

import pytest
from eventsourcing.persistence import StoredEvent
from hypothesis import given
from hypothesis import strategies as st

from kcode_session_history import CompletionReceipt, CorruptionError, UnsupportedFormatError
from kcode_session_history.application.ports.streams import LogHeader
from kcode_session_history.infrastructure.codecs import CODECS, frames, journal_lines, receipt_lines
from kcode_session_history.infrastructure.files import file_objects

TYPED = (CorruptionError, UnsupportedFormatError)
EVENT = (
    rb'{"role":"system-message","text":"{\"contextEventVersion\":1,\"recordedAt\":\"\",'
    rb'\"kind\":{\"type\":\"note\",\"label\":\"a\",\"value\":[1]}}"}'
)
RECORD = b'{"kind":"session_stop","value":{"id":"a","sessionId":"s","scope":"turn"}}'
RECEIPT = CompletionReceipt(session_object_id="é\U0001f30a", ingress_source=[-1.5e-9, None, "\0"])
HEADER = frames.encode_header(LogHeader("s", "today"))


def batch(count):
    events = [StoredEvent("s", number, "", EVENT) for number in range(count)]
    return frames.encode_batch(events, 0)[0]


def parse_log(data):
    _, start = frames.decode_header(data, "log")
    found = frames.scan(data, start, 0, "log")
    assert start <= found.end <= len(data)
    if found.damage:
        raise found.damage
    return [CODECS.log.to_domain_event(StoredEvent("s", 1, "", it)) for it in found.payloads]


def parse_journal(data):
    found = journal_lines.scan(data, 0, "journal")
    assert found.end <= len(data)
    if found.damage:
        raise found.damage
    return [CODECS.journal.to_domain_event(StoredEvent("s", 1, "", it)) for it in found.records]


def parse_object(data):
    def read(offset, size):
        assert offset + size <= max(len(data), 62), "it asks for no more than the file has"
        return data[offset : offset + size]

    return file_objects.decode_header(read, len(data), "object")


def parse_receipts(data):
    found = receipt_lines.scan(data, 0, "receipts")
    assert found.end <= len(data)
    if found.damage:
        raise found.damage[0]
    return found.receipts


SAMPLES = {
    parse_log: HEADER + batch(1) + batch(2) + frames.frame(frames.SEAL, b""),
    parse_journal: journal_lines.encode(RECORD) * 2,
    parse_object: file_objects.encode_header("a", "b/c", 4, sha256(b"data").digest()) + b"data",
    parse_receipts: b"bare\n" + receipt_lines.encode(RECEIPT) * 2,
}
each_parser = pytest.mark.parametrize("parse", SAMPLES, ids=lambda parse: parse.__name__)

_lengths = st.sampled_from([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)
_tokens = st.sampled_from(
    [b"\n", b"\r", b"\0" * 50, b"{", b'"', b"[" * 5000, b"\\ud800", b"9" * 5000]
)


@st.composite
def mangled(draw, sample):
    data = bytearray(sample)
    for _ in range(draw(st.integers(1, 4))):
        start, new = (
            draw(st.integers(0, len(data))),
            draw(st.binary(max_size=8) | _lengths | _tokens),
        )
        data[start : start + draw(st.sampled_from([0, len(new), len(data)]))] = new
    return bytes(data)


@contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= size
    finally:
        tracemalloc.stop()


@each_parser
@given(data=st.data())
def test_any_bytes_give_a_value_or_a_typed_error(parse, data):
    assert parse(SAMPLES[parse])
    for _ in range(5):
        content = data.draw(mangled(SAMPLES[parse]) | st.binary(max_size=200))
        with at_most(500_000 + 50 * len(content)), suppress(*TYPED):
            parse(content)


@given(event=mangled(EVENT), record=mangled(RECORD), header=mangled(HEADER[53:]))
def test_so_does_any_content_under_a_right_checksum(event, record, header):
    for parse, content in (
        (parse_log, frames.MAGIC + frames.frame(frames.HEADER, header)),
        (parse_log, HEADER + frames.frame(frames.EVENT, event)),
        (parse_journal, b"%b %b\n" % (sha256(record).hexdigest().encode(), record)),
    ):
        with at_most(500_000 + 50 * len(content)), suppress(*TYPED):
            parse(content)


@pytest.mark.parametrize("parse", [parse_log, parse_object], ids=["log", "object"])
def test_no_length_field_is_believed(parse):
    sample = SAMPLES[parse]
    for offset in range(len(sample) - 8):
        with at_most(100_000), suppress(*TYPED):
            parse(sample[:offset] + b"\xff" * 8 + sample[offset + 8 :])


def flips(data):
    for offset in range(len(data)):
        for bit in range(8):
            yield offset, data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


@pytest.mark.parametrize(
    ("parse", "sample"),
    [*list(SAMPLES.items())[:2], (parse_log, HEADER + batch(2))],
    ids=["sealed log", "journal", "open log"],
)
def test_every_flipped_bit_is_damage_and_never_a_torn_tail(parse, sample):
    for offset, flipped in flips(sample):
        with pytest.raises(CorruptionError) as raised:
            parse(flipped)
        assert raised.value.offset <= offset


def test_a_batch_that_is_cut_at_any_byte_is_absent():
    tail = batch(3)
    for size in range(len(tail)):
        assert len(parse_log(HEADER + batch(1) + tail[:size])) == 1
    assert len(parse_log(HEADER + batch(1) + tail)) == 4


def test_a_journal_line_that_is_cut_at_any_byte_is_absent():
    line = journal_lines.encode(RECORD)
    for size in range(len(line)):
        assert len(parse_journal(line + line[:size])) == 1
        assert len(parse_journal(line + line[:size].ljust(len(line), b"\0"))) == 1


def test_a_receipt_that_is_cut_at_any_byte_is_absent():
    line = receipt_lines.encode(RECEIPT)
    for size in range(len(line) - 1):
        assert parse_receipts(line + line[:size]) == [RECEIPT]
        assert parse_receipts(line + line[:size].ljust(len(line), b"\0")) == [RECEIPT]


@pytest.mark.parametrize("parse", [parse_log, parse_journal, parse_receipts])
def test_any_number_of_zeros_is_a_torn_tail(parse):
    sample = SAMPLES[parse]
    for size in (*range(1, 100), 4096, 8192):
        assert parse(sample + bytes(size)) == parse(sample)
