"""Keeps every test on this machine and inside its own folder."""

import os

import pytest

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    MPLBACKEND="agg",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
)
for name in (
    "HOOKBUS_SINKS",
    "HOOKBUS_PLUGINS",
    "HOOKBUS_DIR",
    "HOOKBUS_QUIET",
    "MLFLOW_TRACKING_URI",
):
    os.environ.pop(name, None)


def pytest_configure():
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".wandb-home"))
