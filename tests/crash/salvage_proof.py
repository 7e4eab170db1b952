"""Crashes a salvage at every operation."""

from collections import Counter

from kcode_session_history.chatend import BoxOwner
from kcode_session_history.infrastructure.files.file_store import FileStore
from kcode_session_history.maintenance import salvage, verify
from kcode_session_history.testing.simulated_disk import SimulatedDisk
from tests.crash.proof import require
from tests.crash.workflows import PICTURE, ROOT, SESSION, STEM, a_session_with_an_object, connect


def damaged_disk(log_offset, journal_offset):
    """A session with two objects. The first, its log and its journal each have a wrong byte."""
    disk = SimulatedDisk()
    with connect(disk, process=0) as history:
        a_session_with_an_object(history)
        with history.open_session(SESSION) as session:
            session.stage_object(PICTURE[::-1], media_type="image/png")
            session.create_box("Last", BoxOwner.USER, "Last")
        history.checkpoint(SESSION, {"step": 1}, expected_version=None)
    files, damaged = FileStore.open(ROOT, disk=disk).files, {}
    places = {".session-log": log_offset, ".session-control": journal_offset}
    for suffix, offset in {**places, "-1.pending-object": -1}.items():
        with files.locked(STEM + suffix) as fd:
            files.write(fd, b"\x7f", offset % disk.size(fd))
            disk.sync(fd)
            damaged[suffix] = files.read(fd)
    return disk, [*damaged.values(), disk.files()[f"{STEM}-2.pending-object"]]


def store_on(disk):
    return FileStore.open(ROOT, read_only=True, disk=disk)


def prove_salvage():
    counts = Counter()
    for offsets in ((-400, -20), (20, -20), (-400, 20)):
        disk, originals = damaged_disk(*offsets)
        with disk.crash_points() as points:
            salvage(store_on(disk))
        for point in reversed(points):
            counts["crash points"] += 1
            for survivor in point.disk.after_power_cuts():
                counts["disks checked"] += 1
                if point.before is not None:
                    salvage(store_on(survivor))
                require(verify(store_on(survivor)).ok, "a salvage lasts", point.before)
                connect(survivor).close()
                kept = survivor.files().values()
                require(all(it in kept for it in originals), "no original is lost", point.before)
    return counts
