import json
import math
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import hookbus
from hookbus import Bus
from hookbus._cli.commands import main
from support.sinks import file_sink

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


def run(*words, code=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def finished(name, sinks=(), **options):
    with Bus(sinks, name=name, config={"lr": 0.1}, **options) as bus:
        for step in range(1, 101):
            bus.log({"train/loss": 9.0 if step == 50 else 1 / step, "odd": math.nan}, step)
    return bus


def test_runs_and_show_work_on_a_live_run_and_say_what_a_sink_lacks():
    Path("points.down").touch()
    finished("stuck", [file_sink()], close_timeout=0.5)
    with Bus(name="live \x1b[31m") as live:
        live.log({"val/acc": 0.5}, 7)
        listed = json.loads(run("runs", "--json").stdout)
        text = run("runs").stdout + run("show", "latest").stdout
    assert sorted((x["status"], x["step"]) for x in listed) == [("finished", 100), ("running", 7)]
    assert {"train/loss": 0.01, "odd": "nan"} in [x["metrics"] for x in listed]
    assert "FileSink lacks" in text and "val/acc=0.5" in text
    assert "\x1b" not in text and r"\x1b[31m" in text
    shown = run("show", "stuck").stdout
    assert "▁█▁" in shown and "lr" in shown and "Logging faults" in shown


def test_a_run_is_found_by_path_id_prefix_name_or_latest():
    first, second = finished("one"), finished("two")
    for wanted, bus in [
        (first.path, first),
        (first.id[:6], first),
        ("one", first),
        ("latest", second),
    ]:
        shown = json.loads(run("show", wanted, "--json").stdout)
        assert (shown["id"], shown["metrics"]["train/loss"]["max"]) == (bus.id, 9)
    finished("one")
    assert "matches 2 runs" in run("show", "one", code=1).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no run 'broken'"),
        (b"", "is empty"),
        (b"\xff\x00garbage\n", "first line of the journal"),
        (b'{"kind":"header","format":99}\n', "format 99, which is newer"),
    ],
)
@pytest.mark.parametrize(
    "command", [["show"], ["show", "--html", "page.html"], ["sync", "--to", "tensorboard"]]
)
def test_an_unreadable_run_gets_its_cause_and_a_failing_exit(content, cause, command):
    if content is not None:
        Path(".hookbus/broken").mkdir(parents=True)
        Path(".hookbus/broken/journal.jsonl").write_bytes(content)
        assert cause in run("runs", code=1).stderr
        assert "cannot be read" in run("gc", "--journal-only", "--undelivered").stdout
    assert cause in run(*command, "broken", code=1).stderr


def test_a_damaged_line_costs_only_itself_and_a_torn_one_is_no_damage():
    file = (bus := finished("run")).path / "journal.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[:-1]) + b'{"kind":"scal')
    with Bus(resume="run") as resumed:
        resumed.log({"train/loss": 1}, 101)
    assert len(hookbus.read_run(bus.path).scalars["train/loss"].steps) == 101
    run("show", "run")
    file.write_bytes(b"".join([*lines[:10], b"\0\0 damage\n", *lines[11:]]))
    result = run("show", "run", "--json", code=1)
    assert json.loads(result.stdout)["metrics"]["train/loss"]["points"] == 99
    assert "is damaged" in result.stderr


def test_gc_frees_delivered_runs_and_others_only_when_told():
    Path("points.down").touch()
    buses = [
        finished("sent", ["tensorboard"]),
        finished("stuck", [file_sink()], close_timeout=0.5),
        finished("alone"),
    ]
    with Bus() as live:
        live.log({"x": 1})
        for words, kept in [
            (["--dry-run"], [True, True, True]),
            ([], [False, True, True]),
            (["--undelivered"], [False, False, True]),
            (["--undelivered", "--journal-only"], [False, False, False]),
        ]:
            run("gc", *words)
            assert [bus.path.exists() for bus in (*buses, live)] == [*kept, True]


def test_a_run_from_someone_else_runs_no_code_and_reads_no_other_file(tmp_path, monkeypatch):
    Path("private.txt").write_text("not for upload")
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    bus = finished("foreign")
    (bus.path / "files/link").mkdir()
    (bus.path / "files/link/x").symlink_to(tmp_path / "private.txt")
    with (bus.path / "journal.jsonl").open("a") as file:
        for path in (
            "../../private.txt",
            str(tmp_path / "private.txt"),
            "files/link",
            "files/link/x",
        ):
            record = {
                "kind": "artifact",
                "step": 1,
                "time": 1,
                "name": "a",
                "type": "b",
                "path": path,
            }
            file.write(json.dumps(record) + "\n")
    (bus.path / "sinks/x").mkdir(parents=True)
    (bus.path / "sinks/x/address.json").write_text('{"sink": "planted:Sink"}')
    run("sync", "foreign", code=1)
    run("sync", "foreign", "--to", "tensorboard")
    assert not Path("ran").exists()
    assert not any(
        b"not for upload" in f.read_bytes() for f in Path("runs").rglob("*") if f.is_file()
    )


@pytest.mark.parametrize(
    "resave", [bytes, lambda x: b"\xef\xbb\xbf" + x.replace(b"\n", b"\r\n\r\n"), bytes.rstrip]
)
def test_the_kept_journal_of_format_1_opens_whole(resave):
    file = Path(shutil.copytree(FIXTURE, "kept"), "journal.jsonl")
    file.write_bytes(resave(file.read_bytes()))
    kept = hookbus.read_run("kept")
    assert (kept.name, kept.status, kept.damage, kept.tags) == (
        "fixture",
        "finished",
        [],
        {"label": ""},
    )
    assert (kept.params["lr"], kept.scalars["train/loss"].steps) == (0.1, [1, 2])
    assert kept.scalars["odd"].values == [math.inf] and "planted" in kept.faults[0]
    assert {x.kind for x in kept.media} == set(
        "text image figure audio histogram table artifact model".split()
    )
    assert all(record.path.exists() for record in kept.media if hasattr(record, "path"))


def test_a_run_is_a_dataframe_and_displays_in_a_notebook():
    with Bus(name="<b>") as bus:
        for step, values in [(1, {"a": 1}), (2, {"a": 2, "b": 5}), (2, {"a": 3})]:
            bus.log(values, step)
    found = hookbus.read_run("latest")
    frame = found.to_dataframe()
    assert (frame.index.name, frame["a"].to_dict(), frame["b"].dropna().to_dict()) == (
        "step",
        {1: 1, 2: 3},
        {2: 5},
    )
    assert found._repr_html_().startswith("<iframe") and "<b>" not in found._repr_html_()


def test_a_bus_says_where_its_run_is_unless_quiet(capsys, monkeypatch):
    bus = finished("loud", ["tensorboard"])
    said = capsys.readouterr().err
    assert str(bus.path) in said and "tensorboard --logdir" in said
    monkeypatch.setenv("HOOKBUS_QUIET", "1")
    finished("quiet")
    assert capsys.readouterr().err == ""
