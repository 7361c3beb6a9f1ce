"""Each tracker as its users call it, and each framework's own integration with it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Log = Callable[[dict[str, float], int], object]
_AIM_METRICS_ONLY = {
    "capture_terminal_logs": False,
    "system_tracking_interval": None,
    "log_system_params": False,  # It needs pkg_resources, which setuptools no longer has.
}


def mlflow_uri(folder: Path) -> str:
    return os.environ.get("BENCHMARK_MLFLOW_URL") or f"sqlite:///{folder}/mlflow.db"


@contextmanager
def direct(tracker: str, folder: Path) -> Iterator[tuple[Log, Any]]:
    """A function that logs one step, and the tracker's run."""
    if tracker.startswith("mlflow"):
        import mlflow

        mlflow.set_tracking_uri(mlflow_uri(folder))
        wait = tracker != "mlflow-async"
        with mlflow.start_run() as run:
            yield lambda values, step: mlflow.log_metrics(values, step, synchronous=wait), run
            mlflow.flush_async_logging()
    elif tracker == "wandb":
        import wandb

        with wandb.init(dir=folder) as run:
            yield lambda values, step: run.log(values), run
    elif tracker == "aim":
        import aim

        run = aim.Run(repo=str(folder), **_AIM_METRICS_ONLY)
        yield lambda values, step: run.track(values, step=step), run
        run.close()
    else:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(new_log_dir(folder)) as writer:
            yield lambda values, step: [writer.add_scalar(*x, step) for x in values.items()], writer


def new_log_dir(folder: Path) -> str:
    return str(folder / "runs" / os.urandom(4).hex())


def lightning_logger(tracker: str, folder: Path) -> Any:
    from lightning.pytorch import loggers

    if tracker.startswith("mlflow"):
        return loggers.MLFlowLogger(tracking_uri=mlflow_uri(folder))
    if tracker == "wandb":
        return loggers.WandbLogger(save_dir=folder)
    if tracker == "aim":
        from aim.pytorch_lightning import AimLogger

        return AimLogger(str(folder), **_AIM_METRICS_ONLY)
    return loggers.TensorBoardLogger(folder / "runs")


def ignite_logger(tracker: str, folder: Path) -> Any:
    from ignite import handlers

    if tracker == "wandb":
        return handlers.WandBLogger(dir=folder)
    if tracker == "aim":
        from aim.pytorch_ignite import AimLogger

        return AimLogger(str(folder), **_AIM_METRICS_ONLY)
    if tracker == "tensorboard":
        return handlers.TensorboardLogger(new_log_dir(folder))
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = str(tracker == "mlflow-async")
    return handlers.MLflowLogger(mlflow_uri(folder))


def fastai_callbacks(tracker: str, folder: Path) -> list[Any]:
    """It logs the loss and hyperparameters. fastai's WandbCallback raises a NameError."""
    if tracker == "tensorboard":
        from fastai.callback.tensorboard import TensorBoardCallback

        return [TensorBoardCallback(new_log_dir(folder), trace_model=False, log_preds=False)]
    return []


def transformers_callback(tracker: str, folder: Path, run: Any) -> Any:
    """Each joins the run that `direct` has opened. None where there is no such callback."""
    from transformers import integrations

    if tracker == "tensorboard":
        return integrations.TensorBoardCallback(run)
    kind = {"mlflow": integrations.MLflowCallback, "wandb": integrations.WandbCallback}.get(tracker)
    return kind and kind()
