"""Real two-rank gloo runs on loopback."""

import json
import sys

import pytest

import hookbus
from hookbus.testing import Task, assert_same_stream
from hookbus.torchkit import _ranks as distributed
from support import processes, rigs
from support.runs import stream, train
from support.sinks import delivered_steps

SCRIPT = processes.TESTS / "support" / "ranks.py"
ENVIRONMENT = {"ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    launch = [
        processes.BIN / "torchrun",
        "--nproc-per-node=2",
        f"--master-port={processes.free_port()}",
    ]
    scenarios = "ddp fsdp fsdp_skips lopsided one_diverges ignite transformers fastai".split()
    scenarios += ["evaluates_alone", "control"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        processes.command(
            [*launch, "--master-addr=127.0.0.1", SCRIPT, *scenarios],
            SHARED=str(folder),
            **ENVIRONMENT,
        )
    return folder


def named(folder, name):
    (run,) = (
        run for run in map(hookbus.read_run, folder.glob("**/.hookbus/2*")) if run.name == name
    )
    return run


def notes(folder, name):
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]


def assert_one_run_with_each_point_once(folder, name):
    run = named(folder, name)
    assert (run.status, run.faults, run.params["a"]) == ("finished", [], 1)
    assert run.scalars["train/loss"].steps == list(range(1, 17))
    assert any(key.endswith("0.weight/norm") for key in run.scalars)
    assert not any("module" in key for key in run.scalars)
    assert max(delivered_steps(folder / f"{name}.jsonl")) == 16
    return run


def assert_same_as_one_process(run, folder):
    alone = stream(train(rigs.torch_rig(Task(noisy=False), folder), hookbus.Watch(8)))
    found = {name.replace("/net.", "/"): points for name, points in stream(run).items()}
    compared = [
        name
        for name in alone
        if name.startswith(("train/", "grad", "weights/")) and "mean" not in name
    ]
    assert_same_stream(
        {name: found[name] for name in compared}, {name: alone[name] for name in compared}
    )


@pytest.mark.parametrize("name", ["ddp", "fsdp", "ignite", "transformers", "fastai"])
def test_torchrun_gives_one_run_and_one_suggestion(torchrun, name, tmp_path):
    run = assert_one_run_with_each_point_once(torchrun, name)
    first, second = notes(torchrun, name)
    assert first == second
    assert not list((torchrun / "rank1").glob("**/*.*"))
    if name in ("ddp", "fsdp", "ignite"):  # The others deal batches to the ranks in their own way.
        assert_same_as_one_process(run, tmp_path)


def test_sharded_histograms_cover_the_whole_parameter(torchrun):
    histograms = [x for x in named(torchrun, "fsdp").media if x.name == "weights/0.weight"]
    assert [sum(histogram.counts) for histogram in histograms] == [96, 96]


def test_a_sharded_models_skipped_step_is_left_out_and_its_norm_precedes_clipping(torchrun):
    scalars = named(torchrun, "fsdp_skips").scalars
    (first, norms), (second, _) = notes(torchrun, "fsdp_skips")
    means = [sum(first[i : i + 2] + second[i : i + 2]) / 4 for i in (0, 4, 6)]
    assert scalars["train/loss"].values == pytest.approx(means)
    assert scalars["grad/norm"].values == pytest.approx([float(norms[i]) for i in (0, 2, 3)])


def test_the_lightning_logger_alone_serves_spawned_ranks(tmp_path):
    command = [sys.executable, SCRIPT, "lightning_logger"]
    processes.command(command, SHARED=str(tmp_path), **ENVIRONMENT)
    run = named(tmp_path, "logger")
    assert (run.status, run.faults, run.scalars["train/direct"].steps) == ("finished", [], [16])
    assert run.scalars["train/loss"].steps == list(range(1, 17))


def test_a_bus_or_a_failure_on_one_rank_never_deadlocks(torchrun, tmp_path):
    alone, failing = named(torchrun, "on-zero"), named(torchrun, "failing")
    assert alone.scalars["train/loss"].steps == list(range(1, 17))
    assert "ranks [1] sent nothing" in alone.faults[0]
    assert "only_0" in failing.scalars and "only_1" not in failing.scalars
    assert_same_as_one_process(failing, tmp_path)


@pytest.mark.parametrize("framework", rigs.RIGS)
@pytest.mark.parametrize(
    ("case", "step", "status"), [("zero", 3, "finished"), ("one", 8, "failed")]
)
def test_a_stop_on_one_rank_stops_both_at_the_same_step(torchrun, framework, case, step, status):
    first, second = notes(torchrun, f"{framework}-{case}")
    run = named(torchrun, f"{framework}-{case}")
    # The other rank may have begun the next batch already.
    assert first == second and first[0] == run.step and run.step in (step, step + 1)
    assert (run.status, run.faults) == (status, [])
    assert run.stop_reason == f"rank {int(case == 'one')} asked"


@pytest.mark.parametrize("framework", rigs.RIGS)
def test_early_stopping_follows_rank_zero_and_the_average_is_the_same_on_both(torchrun, framework):
    first, second = notes(torchrun, f"{framework}-early")
    run = named(torchrun, f"{framework}-early")
    assert first == second and first[0] == 32
    assert (run.scalars["val/loss"].steps, run.faults) == ([8, 16, 24, 32], [])
    first, second = notes(torchrun, f"{framework}-average")
    averaged, real = (named(torchrun, f"{framework}-{case}") for case in ("average", "zero"))
    assert first == second and averaged.faults == []
    assert averaged.scalars["train/loss"].values[:3] == real.scalars["train/loss"].values[:3]


def test_the_average_on_two_ranks_is_that_of_one_process(torchrun, tmp_path):
    from hookbus_example.average import WeightAverage

    alone = stream(train(rigs.torch_rig(Task(noisy=False), tmp_path), WeightAverage(0.5)))
    for framework in ("torch", "ignite"):  # The others deal the data to the ranks their own way.
        found = named(torchrun, f"{framework}-average").scalars["val/loss"].values
        assert found == pytest.approx([value for _, value in alone["val/loss"]], rel=1e-4)


def test_a_rank_that_evaluates_alone_stops_both_also_after_a_resume(torchrun):
    assert notes(torchrun, "alone") == [[32, 32]] * 2


def test_when_one_rank_diverges_both_stop_on_the_same_step(torchrun):
    first, second = notes(torchrun, "one_diverges")
    assert first == second and first[0] == 31


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightnings_own_launchers(strategy, tmp_path):
    scenario = strategy.replace("ddp", "lightning")
    processes.command([sys.executable, SCRIPT, scenario], SHARED=str(tmp_path), **ENVIRONMENT)
    assert len(list(tmp_path.glob(".hookbus/2*"))) == 1
    run = assert_one_run_with_each_point_once(tmp_path, f"lightning-{strategy}")
    assert (run.scalars["after"].steps, run.params["before"]) == ([16], "the launch")
    assert run.scalars["train/direct"].steps == [16]
    if strategy == "ddp":
        first, second = notes(tmp_path, "lightning-ddp")
        assert first == second


def test_a_rank_that_is_known_only_later_leaves_no_run(tmp_path):
    port = str(processes.free_port())
    processes.command([sys.executable, SCRIPT, "spawned"], SHARED=str(tmp_path), PORT=port)
    assert len(list(tmp_path.glob(".hookbus/2*"))) == 1
    assert_same_as_one_process(assert_one_run_with_each_point_once(tmp_path, "late"), tmp_path)


@pytest.mark.parametrize(
    ("variables", "lead"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "0"}, False),
        ({"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}, True),
        ({"WORLD_SIZE": "2", "NODE_RANK": "1", "LOCAL_RANK": "0"}, False),
        ({"RANK": "3"}, True),
    ],
)
def test_the_global_rank_decides(variables, lead, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert distributed.is_lead() is lead
