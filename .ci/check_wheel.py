"""Uses the installed wheel, in an environment with one tracker and no framework."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookbus

assert Path(hookbus.__file__).is_relative_to(sys.prefix), hookbus.__file__
for entry in importlib.metadata.distribution("hookbus").entry_points:
    package = importlib.util.find_spec(entry.module.partition(".")[0])
    assert Path(package.origin).with_name("py.typed").exists(), entry
assert importlib.util.find_spec("adapters") is importlib.util.find_spec("sinks") is None

with hookbus.Bus(["tensorboard"], strict=True) as bus:
    bus.log({"loss": 0.5, "picture": hookbus.Image([[0, 1]])}, step=3)
(folder,) = Path("runs").iterdir()
(point,) = EventAccumulator(str(folder)).Reload().Scalars("loss")
assert (point.step, point.value) == (3, 0.5)

command = Path(sys.executable).with_name("hookbus")
subprocess.run([command, "show", "latest", "--html", "run.html"], check=True)
assert "data:image/png" in Path("run.html").read_text(encoding="utf-8")
print("The wheel works.")
