"""A conversation store and a capability for Pydantic AI. They need the extra `pydantic-ai`."""

from kcode_session_history.adapters.pydantic_ai._fit_history import FitHistory
from kcode_session_history.adapters.pydantic_ai._history_store import HistoryStore

__all__ = ["FitHistory", "HistoryStore"]
