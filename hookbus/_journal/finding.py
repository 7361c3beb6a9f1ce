"""Finds runs by their path, id or name."""

import os
from pathlib import Path

from hookbus import records
from hookbus._journal import lines as journal
from hookbus.errors import RunError


def runs_root() -> Path:
    return Path(os.environ.get("HOOKBUS_DIR") or ".hookbus").expanduser().resolve()


def run_folders() -> list[Path]:
    """Every run under the root, oldest first."""
    return [path.parent for path in sorted(runs_root().glob(f"*/{journal.JOURNAL}"))]


def find_run(run: str | os.PathLike[str]) -> Path:
    wanted = os.fspath(run)
    path = Path(wanted).resolve()
    if path.name == journal.JOURNAL and path.is_file():
        return path.parent
    if wanted and os.path.isfile(path / journal.JOURNAL):
        return path
    headers = {}
    for folder in run_folders():
        try:
            headers[folder] = journal.read_header(folder)
        except RunError:
            # Known by its folder alone, so that asking for it tells what is wrong with it.
            run_id = folder.name.rpartition("-")[2]
            written = (folder / journal.JOURNAL).stat().st_mtime
            headers[folder] = records.Header(0, run_id, folder.name, step=0, time=written)
    if wanted == "latest" and headers:
        return max(headers, key=lambda folder: headers[folder].time)
    matches = [f for f, header in headers.items() if wanted in (header.name, f.name)] or [
        f for f, header in headers.items() if wanted and header.run_id.startswith(wanted.lower())
    ]
    if len(matches) > 1:
        ids = ", ".join(headers[folder].run_id for folder in matches)
        raise RunError(f"{wanted!r} matches {len(matches)} runs: {ids}. Use one of these ids.")
    if matches:
        return matches[0]
    if os.path.exists(wanted):
        raise RunError(f"{path} is not a run: it has no {journal.JOURNAL}.")
    raise RunError(
        f"There is no run {wanted!r}: no such folder, and no such id or name under {runs_root()}."
    )
