"""Decides which runs `hookbus gc` may remove."""

from pathlib import Path

from hookbus._journal import lines as journal
from hookbus._journal.cursors import cursor_stores
from hookbus._journal.liveness import is_live
from hookbus.errors import RunError


def reason_to_keep(run: Path, *, undelivered: bool, journal_only: bool) -> str | None:
    """None if the run may go. The flags allow removing the only copy of some data."""
    try:
        journal.read_header(run)
    except RunError:
        return "its journal cannot be read"
    if is_live(run):
        return "it is running"
    sinks = cursor_stores(run)
    # A live object may have kept its records in the memory of a process that is gone.
    if not journal_only and not any(store.address().named for store in sinks):
        return "it went to no named sink (--journal-only removes it)"
    lacking = [x.address().sink for x in sinks if not x.is_complete() or x.progress().rejected]
    if lacking and not undelivered:
        return f"{', '.join(lacking)} lacks some of it (--undelivered removes it)"
    return None


def size_on_disk(run: Path) -> int:
    return sum(path.lstat().st_size for path in run.rglob("*") if not path.is_dir())
