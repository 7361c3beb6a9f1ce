from pathlib import Path

import pytest
import torch

import hookbus
from hookbus.testing import Task
from support import processes
from support.rigs import ignite_rig
from support.runs import media, train


def test_globs_the_commit_and_versions_are_logged_and_unreadable_files_are_named(tmp_path):
    Path("conf/deep").mkdir(parents=True)
    Path("conf/deep/a.yaml").write_bytes(b"\xef\xbb\xbfpassword: made-up\r\nlr: 1\r\n")
    Path("conf/wide.yaml").write_text("password: made-up", encoding="utf-16")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    for words in (["init", "-q"], ["add", "conf"], [*identity, "commit", "-qm", "x"]):
        processes.command(["git", *words])
    bus = train(
        ignite_rig(Task(), tmp_path), hookbus.ConfigSnapshot("conf/**/*.yaml"), strict=False
    )
    (artifact,), run = media(bus, "config"), hookbus.read_run(bus.path)
    assert (artifact.path / "conf/deep/a.yaml").read_bytes() == b"password: ***\r\nlr: 1\r\n"
    assert (
        f"torch=={torch.__version__.partition('+')[0]}"
        in (artifact.path / "hookbus-packages.txt").read_text()
    )
    assert (
        run.params["code/git_commit"]
        == processes.command(["git", "rev-parse", "HEAD"]).stdout.strip()
    )
    assert run.params["code/git_dirty"] is False
    assert "wide.yaml" in run.faults[0] and not (artifact.path / "conf/wide.yaml").exists()


def test_hydras_folder_is_found_wherever_it_is_and_masked():
    Path("config.yaml").write_text("lr: 0.1\ntoken: none\n")
    source = """
        import hookbus, hydra, torch
        from hookbus_torch import track

        @hydra.main(config_path=".", config_name="config", version_base=None)
        def main(config):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            loop = track(model, optimizer, plugins=["config_snapshot"], config=config)
            list(loop.train([0]))

        main()
    """
    processes.run(
        source, "hydra.run.dir=far/away", "hydra.output_subdir=odd", "token=made-up-value"
    )
    run = hookbus.read_run("latest")
    assert (run.media[0].path / ".hydra/config.yaml").read_text() == "lr: 0.1\ntoken: ***\n"
    assert not any(
        b"made-up-value" in file.read_bytes() for file in run.path.rglob("*") if file.is_file()
    )


def test_a_pattern_that_matches_nothing_raises_at_set_up():
    with pytest.raises(FileNotFoundError, match=r"absent/\*"):
        hookbus.ConfigSnapshot(["absent/*"])
