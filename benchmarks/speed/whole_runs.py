"""Whole runs in fresh processes: the time to the first step, and until the tracker has all."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

LENGTHS = (100, 3000, 10_000)
ROOT = Path(__file__).resolve().parents[2]
TRACKERS = ("mlflow", "wandb", "aim", "tensorboard")


def start_and_finish(rounds: int) -> Iterator[Sequence[str]]:
    from benchmarks.speed.measuring import header, ms, ratio
    from benchmarks.speed.steps import delivered

    def measure(who: str, tracker: str, steps: int) -> dict[str, float]:
        folder = Path(tempfile.mkdtemp(dir=".")).resolve()
        environment = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("MLFLOW_TRACKING", "WANDB_SERVICE", "MLFLOW_ENABLE"))
        }
        command = [sys.executable, "-m", "benchmarks.speed.whole_runs", who, tracker, str(steps)]
        subprocess.run(
            command,
            cwd=folder,
            env={**environment, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            check=True,
        )
        assert delivered(tracker, folder, 10) == Counter(map(float, range(1, steps + 1)))
        return json.loads((folder / "times.json").read_text())

    for package in ("hookbus", "adapters", "sinks"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip has done for the trackers.
    yield from header("Until", "Tracker", "Native", "hookbus", "Times shorter")
    for tracker in TRACKERS:
        found: dict[tuple[str, str], list[float]] = {}
        for steps in LENGTHS:
            for turn in range(rounds if steps == LENGTHS[0] else min(rounds, 2)):
                for who in ("native", "hookbus")[:: -1 if turn % 2 else 1]:
                    times = measure(who, tracker, steps)
                    found.setdefault(("the first step", who), []).append(times["first"])
                    found.setdefault((f"{steps:,} steps are stored", who), []).append(times["all"])
        for what in dict.fromkeys(what for what, _ in found):
            theirs, ours = found[what, "native"], found[what, "hookbus"]
            yield what, tracker, ms(theirs), ms(ours), ratio(theirs, ours)


def _one_run(who: str, tracker: str, steps: int) -> None:
    """The clock starts before the logger is imported, and after the framework is."""
    import ignite.engine
    import ignite.handlers  # noqa: F401

    from benchmarks.speed.fits import fit_ignite
    from benchmarks.speed.workload import Workload

    job, bus = Workload(steps, scalars=10), None
    started = time.perf_counter()
    if who == "hookbus":
        import hookbus

        bus = hookbus.Bus([tracker], schedule=False, strict=True)  # The points that native logs.
    job.optimizer.register_step_pre_hook(lambda *_: first.append(time.perf_counter()))
    first: list[float] = []
    fit_ignite(job, bus, None if bus else tracker, Path.cwd())
    if bus:
        bus.close()
    times = {"first": first[0] - started, "all": time.perf_counter() - started}
    Path("times.json").write_text(json.dumps(times))


if __name__ == "__main__":
    _one_run(sys.argv[1], sys.argv[2], int(sys.argv[3]))
