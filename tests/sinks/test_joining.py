"""A run that the user has opened is joined, and left open."""

import json

import pytest

import hookbus
from support import processes, trackers


def test_mlflows_active_run(tmp_path):
    processes.run("""
        import hookbus, mlflow
        with mlflow.start_run() as run:
            mlflow.log_param("lr", 1)
            with hookbus.Bus(["mlflow"], config={"lr": 2}, strict=True) as bus:
                bus.log({"x": 1}, step=3)
            assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
    """)
    found = trackers.read_one("mlflow", tmp_path)
    assert (found.scalars, found.params) == ({"x": [(3, 1)]}, {"lr": "1", "lr.v2": "2"})


def test_mlflows_own_settings_are_followed_in_a_folder_with_an_odd_name(tmp_path):
    (folder := tmp_path / "a b%20é").mkdir()
    processes.run("""
        import os, hookbus, mlflow
        os.chdir("a b%20é")
        mlflow.set_experiment("chosen")
        with hookbus.Bus(["mlflow"], strict=True) as bus:
            bus.log({"x": 1})
        assert list(mlflow.search_runs(experiment_names=["chosen"])["metrics.x"]) == [1]
    """)
    assert (folder / "mlflow.db").exists()


def test_wandbs_run_gets_everything_even_if_it_is_finished_before_the_bus(tmp_path):
    """Also fails if the private API for this has moved."""
    done = processes.run("""
        import hookbus, wandb
        run = wandb.init(config={"lr": 1})
        with hookbus.Bus(["wandb"], config={"lr": 2}, strict=True) as first:
            first.log({"x": 1}, step=5)
        run.log({"own": 1})
        bus = hookbus.Bus(["wandb"])
        bus.log({"x": 2}, step=3)
        wandb.finish()
        bus.log({"x": 3}, step=4)
    """)
    found = trackers.read_one("wandb", tmp_path)
    assert found.scalars["x"] == [(5, 1), (3, 2)] and len(found.scalars["own"]) == 1
    assert found.params["lr.v2"] == 2
    assert "has been finished" in done.stderr


@pytest.mark.parametrize("live", [False, True])
def test_a_token_on_the_command_line_is_in_no_file_of_wandbs(live, tmp_path):
    source = f"""
        import sys, hookbus, hookbus_wandb
        sink = hookbus_wandb.WandbSink() if {live} else "wandb"
        bus = hookbus.Bus([sink], config={{"argv": sys.argv}})
        print(sys.argv)
        bus.log({{"x": 1}})
    """
    processes.run(source, "--api-key", "made-up-token")
    assert trackers.read_one("wandb", tmp_path).status == "finished"
    assert not any(
        b"made-up-token" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
    )


def test_a_long_param_is_visibly_cut_in_mlflow_and_kept_whole_in_a_file(tmp_path):
    config = {"long": "x" * 10_000, **{f"key{index}": index for index in range(500)}}
    with hookbus.Bus([trackers.sink("mlflow", tmp_path)], config=config, strict=True):
        pass
    found = trackers.read_one("mlflow", tmp_path)
    client, run = found.raw
    assert len(found.params) == 501 and "10000 characters" in found.params["long"]
    with open(client.download_artifacts(run.info.run_id, found.files[0], ".")) as file:
        assert hookbus.read_run("latest").params == json.load(file) == config
