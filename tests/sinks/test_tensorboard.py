from pathlib import Path

import fsspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import api_pb2, metadata

import hookbus
from hookbus_tensorboard import TensorBoardSink
from support import trackers


@pytest.fixture
def bucket(tmp_path):
    """A store that is not the disk. Its `fetch` copies it to where the reader looks."""
    files, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/runs"
    yield url, lambda: files.get(url, str(tmp_path / "runs"), recursive=True)
    files.rm(url, recursive=True)


def test_a_url_gets_a_long_run_in_small_files_and_no_local_folder_is_made(bucket, tmp_path):
    url, fetch = bucket
    Path("weights[1].bin").write_bytes(b"abc")
    with hookbus.Bus([TensorBoardSink(url)], strict=True) as bus:
        bus.log_artifact("weights[1].bin", name="weights")
        for step in range(1, 20_001):
            bus.log({"x": float(step)}, step)
            if step % 2000 == 0:
                bus.flush()
    assert not list(tmp_path.rglob("*tfevents*"))
    fetch()
    found = trackers.read_one("tensorboard", tmp_path)
    assert found.scalars["x"] == [(step, step) for step in range(1, 20_001)]
    assert (found.status, [file.read_bytes() for file in found.files]) == ("finished", [b"abc"])
    sizes = [file.stat().st_size for file in tmp_path.rglob("*tfevents*")]
    assert len(sizes) > 1 and max(sizes) < 2**19


def test_a_url_that_nothing_opens_is_refused_at_set_up():
    with pytest.raises(hookbus.SetupError, match=r"log_dir at s33:// .* not known"):
        hookbus.sink("tensorboard", log_dir="s33://bucket/runs")


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_resumed_run_shows_its_last_status_and_params(scheme, tmp_path):
    def bus(resume=None):
        sink = TensorBoardSink(f"{scheme}{tmp_path}/runs")
        return hookbus.Bus([sink], resume=resume, strict=True)

    with pytest.raises(ValueError, match="planted"), bus() as first:
        first.log({"x": 1.0}, 1)
        raise ValueError("planted")
    watching = EventAccumulator(str(next(tmp_path.glob("runs/*")))).Reload()
    with bus(first.id) as second:
        second.log_params({"late": 2})
        second.log({"x": 2.0}, 2)
    found = trackers.read_one("tensorboard", tmp_path)
    ending = found.raw.SummaryMetadata(metadata.SESSION_END_INFO_TAG).plugin_data.content
    assert metadata.parse_session_end_info_plugin_data(ending).status == api_pb2.STATUS_SUCCESS
    assert (found.status, found.hparams["late"].number_value) == ("finished", 2)
    assert found.scalars["x"] == [(1, 1), (2, 2)]
    assert [point.step for point in watching.Reload().Scalars("x")] == [1, 2]
