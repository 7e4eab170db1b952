"""Checks a store for damage, and rescues damaged sessions."""

from kcode_session_history.maintenance.findings import Finding, FindingKind
from kcode_session_history.maintenance.salvaging import Repair, Salvaged, salvage
from kcode_session_history.maintenance.verifying import Report, verify

__all__ = ["Finding", "FindingKind", "Repair", "Report", "Salvaged", "salvage", "verify"]
