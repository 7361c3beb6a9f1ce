"""Opens or joins a W&B run. W&B is imported by the courier alone."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hookbus import Connection, Destination, Rejected, hookimpl
from hookbus.records import Header, Record, RunStatus, Status
from hookbus.sinkkit import expect, expect_text, require, sanitize_name
from hookbus_wandb import private

_MODES = ("online", "offline", "disabled")
_EXIT_CODES = {"failed": 1, "killed": 255}
# W&B would describe the courier's process, and a trainer's command line may hold credentials.
_COLLECT_NOTHING: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "silent": True,
}


class WandbSink:
    """Each option defaults to W&B's own environment variable, and `project` first to the bus's."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        mode: str | None = None,
        dir: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
        notes: str | None = None,
    ) -> None:
        require("wandb", extra="wandb")
        expect("mode", mode, mode is None or mode in _MODES, " or ".join(map(repr, _MODES)))
        self._options = {"project": project, "entity": entity, "mode": mode, "dir": dir}
        self._options |= {"group": group, "job_type": job_type, "notes": notes}
        expect_text(**self._options)
        self._joined: Any = None

    @hookimpl
    def sink_locate(self, flush: Callable[[], object]) -> Destination:
        active = getattr(sys.modules.get("wandb"), "run", None)
        if active is not None:
            self._joined = active
            private.before_finish(active, flush)  # A sweep agent finishes it without asking.
            return Destination({"dir": active.settings.root_dir}, in_process=True)
        options = self._options
        options["dir"] = os.path.abspath(options["dir"] or os.environ.get("WANDB_DIR") or ".")
        return Destination({"dir": options["dir"]})

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any]) -> Connection:
        from hookbus_wandb.writer import RunWriter

        self._state, self._run = state, self._joined or self._start(run, state)
        self._writer = RunWriter(self._run, state, own=self._joined is None)
        folder = str(Path(self._run.dir).parent)
        location = f"wandb sync {shlex.quote(folder)}" if self._run.offline else self._run.url
        if self._joined is None and self._run.offline:
            state["unfinished"] = folder
        return Connection(location, buffered=self._joined is None)

    def _start(self, run: Header, state: dict[str, Any]) -> Any:
        import wandb

        run_id = os.environ.get("WANDB_RUN_ID") or sanitize_name(
            run.run_id, forbidden=r"\W", limit=64
        )
        run_id = state.setdefault("id", run_id)
        torn = Path(state.pop("unfinished", "."))
        if torn.name.startswith("offline-run-") and torn.name.endswith(f"-{run_id}"):
            shutil.rmtree(torn, ignore_errors=True)  # All that it held is about to be sent again.
        project = self._options["project"] or run.project
        options: dict[str, Any] = {
            **self._options,
            "project": project and sanitize_name(project, forbidden=r"[/\\#?%:,]", limit=128),
        }
        if options["dir"]:
            os.makedirs(options["dir"], exist_ok=True)
        return wandb.init(
            **options,
            id=run_id,
            name=run.name,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**_COLLECT_NOTHING),
        )

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        finished = self._joined is not None and private.is_finished(self._run)
        if finished and not isinstance(records[0], Status):
            raise Rejected("the W&B run that was joined has been finished")
        self._writer.write(records)

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        if self._joined is None:
            self._run.summary["hookbus/status"] = status
            self._run.finish(exit_code=_EXIT_CODES.get(status, 0))
            self._state.pop("unfinished", None)
