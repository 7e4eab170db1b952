"""The API page names everything public, with the arguments that it really takes."""

import inspect
import re
from pathlib import Path

import pytest

import kcode_session_history
from kcode_session_history import (
    IngressJob,
    IngressWorker,
    Session,
    SessionHistory,
    StreamingReply,
    chatend,
    integration,
)

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
CODE = " ".join(re.findall(r"`([^`\n]+)`", PAGE))
WORDS = set(re.findall(r"\w+", CODE))


@pytest.mark.parametrize("module", [kcode_session_history, chatend, integration])
def test_every_exported_name_is_on_the_page(module):
    assert set(module.__all__) - WORDS == set()


@pytest.mark.parametrize(
    "kind", [SessionHistory, Session, chatend.Chatend, IngressWorker, IngressJob, StreamingReply]
)
def test_every_member_is_on_the_page_with_its_arguments(kind):
    for name, member in inspect.getmembers(kind):
        if name.startswith("_"):
            continue
        assert name in WORDS
        if callable(member):
            real = set(inspect.signature(member).parameters) - {"self", "recorded_at"}
            shown = re.findall(rf"\b{name}\(((?:\(\)|[^)])*)\)", CODE)
            assert any(real <= set(re.findall(r"\w+", arguments)) for arguments in shown), name
