"""Opens an Aim run. Aim is imported by the courier alone."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookbus import Connection, Destination, SetupError, hookimpl
from hookbus.records import Header, Record, RunStatus
from hookbus.sinkkit import expect_text, require

_NEWEST_PYTHON = (3, 12)


class AimSink:
    """
    Args:
        repo: A folder or an `aim://` address. The default is the nearest repository at or above
            the working directory, or else a new one there.
        experiment: The default is the bus's project.
        artifacts_uri: Where files go. The default is `aim-artifacts` in the repo's folder.
    """

    def __init__(
        self,
        repo: str | None = None,
        experiment: str | None = None,
        artifacts_uri: str | None = None,
    ) -> None:
        if sys.version_info[:2] > _NEWEST_PYTHON and importlib.util.find_spec("aim") is None:
            raise SetupError(
                "Aim publishes no wheels past Python 3.12, so the aim extra installs nothing on "
                f"Python {sys.version_info[0]}.{sys.version_info[1]}. Train without this sink, "
                "then from Python 3.12 run: hookbus sync RUN --to aim"
            )
        require("aim", extra="aim")
        expect_text(repo=repo, experiment=experiment, artifacts_uri=artifacts_uri)
        self._repo, self._searches = repo or ".", not repo
        self._experiment, self._artifacts_uri = experiment, artifacts_uri
        self._run: Any = None

    @hookimpl
    def sink_locate(self) -> Destination:
        if self._searches:
            self._repo = str(_nearest_repository(Path.cwd()))
        elif "://" not in self._repo:
            self._repo = os.path.abspath(os.path.expanduser(self._repo)).removesuffix("/.aim")
        return Destination({"repo": self._repo})

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any]) -> Connection:
        from hookbus_aim.writer import RunWriter

        # A second Run object for one hash can corrupt it, so a retry keeps the first.
        self._run = self._run or self._open(run, state)
        state["hash"] = self._run.hash
        self._run.name = run.name
        self._run["hookbus"] = {"run_id": run.run_id, "status": "running"}
        local = Path("." if "://" in self._repo else self._repo).resolve()
        self._run.set_artifacts_uri(self._artifacts_uri or f"file://{local}/aim-artifacts")
        self._writer = RunWriter(self._run, state)
        return Connection(f"aim up --repo {shlex.quote(self._repo)}")

    def _open(self, run: Header, state: dict[str, Any]) -> Any:
        import aim
        from filelock import FileLock

        options = {
            "repo": self._repo,
            "experiment": self._experiment or run.project,
            "capture_terminal_logs": False,
            "system_tracking_interval": None,
        }
        if "://" in self._repo:
            return aim.Run(state.get("hash"), force_resume="hash" in state, **options)
        # Two processes that create one repository at once leave it broken.
        with FileLock(Path(self._repo, ".aim.lock")):
            return aim.Run(state.get("hash"), force_resume="hash" in state, **options)

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        self._writer.write(records)

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        from aim.sdk.index_manager import RepoIndexManager

        if self._run is not None:
            self._closed = self._run.repo, self._run.hash
            self._run["hookbus", "status"] = status
            self._run.close()
            self._run = None
        repo, run_hash = self._closed
        if not repo.is_remote_repo:
            # Until a run is indexed, Aim's own reader does not list it.
            RepoIndexManager.get_index_manager(repo).index(run_hash)


def _nearest_repository(start: Path) -> Path:
    """Search as Aim does, which the trainer would need most of a second to import."""
    return next((each for each in (start, *start.parents) if os.path.isdir(each / ".aim")), start)
