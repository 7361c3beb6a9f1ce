"""The example package, installed and used by name alone."""

import json
import os
import sys
from pathlib import Path

import pytest

import hookbus
from support import processes

EXAMPLE = processes.TESTS.parent / "examples" / "extension"


def test_the_example_installs_works_by_name_and_passes_the_suites(tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    processes.command([*install, "--target", "site", EXAMPLE])
    site = {"PYTHONPATH": str(tmp_path / "site")}
    source = """
        import sqlite3, hookbus
        from hookbus.testing import Task
        from hookbus_example.coach import Coach
        task = Task()
        coach = Coach(task.model, task.make_optimizer(task.model.parameters()), task.loss)
        hookbus.wrap(coach, sinks=["sqlite"], plugins=["best_loss"], strict=True)
        coach.fit(task.train_loader)
        hookbus.bus_of(coach).close()
        query = "SELECT min(value), count(*) FROM rows WHERE name = ?"
        db = sqlite3.connect("metrics.db")
        loss, best = (db.execute(query, [n]).fetchone() for n in ("train/loss", "train/best_loss"))
        assert loss == best and loss[1] == 8
    """
    processes.run(source, **site)
    Path("test_suites.py").write_text((EXAMPLE / "test_conformance.py").read_text())
    assert (
        "25 passed"
        in processes.command([sys.executable, "-m", "pytest", "test_suites.py"], **site).stdout
    )


@pytest.fixture
def rivals(tmp_path, monkeypatch):
    entries = {
        "first": "[hookbus.sinks]\nsame = support.sinks:FileSink\nbroken = absent_module:Sink\n"
        "[hookbus.adapters]\nbroken = absent_module:Adapter\n",
        "second": "[hookbus.sinks]\nsame = hookbus.testing:RecordingSink\n",
    }
    for name, text in entries.items():
        (info := tmp_path / "site" / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return os.pathsep.join([str(tmp_path / "site"), str(processes.TESTS)])


def test_a_duplicate_names_both_owners_and_a_broken_entry_harms_nothing(rivals):
    with pytest.raises(
        hookbus.SetupError, match=r"(?=.*first 1\.0)(?=.*second 1\.0).*module:Class"
    ):
        hookbus.Bus(["same"])
    with pytest.raises(hookbus.SetupError, match="absent_module"):
        hookbus.Bus(["broken"])
    with pytest.raises(hookbus.SetupError, match="No adapter accepts"):
        hookbus.wrap(object())
    with hookbus.Bus(["hookbus.testing:RecordingSink", "tensorboard"], strict=True) as bus:
        bus.log({"x": 1})


def test_plugins_lists_everything_with_its_owner_and_problem(rivals):
    listed = json.loads(processes.hookbus_command("plugins", "--json", PYTHONPATH=rivals).stdout)
    own = [item for item in listed if item["distribution"].startswith("hookbus ")]
    assert len(own) == 16 and not any(item["problem"] for item in own)
    problems = {(item["name"], item["distribution"]): item["problem"] for item in listed}
    assert "absent_module" in problems["broken", "first 1.0"]
    assert "second 1.0 has this name too" in problems["same", "first 1.0"]
