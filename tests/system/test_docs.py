"""Runs the code in the README, the manual and the quickstart."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import hookbus
from support import processes, trackers

ROOT = processes.TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_files(page):
    """Write each block that a file's name introduces."""
    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(text)


def test_the_tutorials_plugin_passes_its_tests_and_installs(tmp_path):
    write_files(ROOT / "docs" / "extending.md")
    assert "7 passed" in processes.command([sys.executable, "-m", "pytest"]).stdout
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    processes.command([*pip, "--target", "site", "."])
    Path("spike_guard.py").unlink()
    source = "import hookbus; hookbus.Bus(plugins=['spike_guard'])"
    processes.run(source, PYTHONPATH=str(tmp_path / "site"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_the_snippets_run_and_log_without_a_fault(page, tmp_path):
    write_files(page)
    done = processes.run("\n".join(["from support.doc_prelude import *", *blocks(page, "python")]))
    assert "and training goes on" not in done.stderr
    for line in "".join(blocks(page, "bash")).splitlines():
        if line.startswith("hookbus "):
            processes.hookbus_command(*shlex.split(line, comments=True)[1:])
    for run in map(hookbus.read_run, tmp_path.glob(".hookbus/2*")):
        assert (run.status, run.faults) == ("finished", [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
            anchor
        )


def test_the_quickstart_trains_three_good_models_into_three_trackers(tmp_path):
    done = processes.command([sys.executable, ROOT / "examples" / "quickstart.py"])
    assert "mlflow ui" in done.stdout and "and training goes on" not in done.stderr
    for tracker in ("mlflow", "wandb", "aim"):
        runs = trackers.read(tracker, tmp_path, only=lambda name: name.endswith("accuracy"))
        assert sorted(run.name for run in runs) == ["fastai", "ignite", "lightning"]
        assert all(run.scalars["val/accuracy"][-1][1] > 0.9 for run in runs)
