"""Wraps a saved torch module as an MLflow model, without ever loading it."""

import platform
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from hookbus import records
from hookbus.sinkkit import sanitize_name

_RECORD_TAG = "hookbus.record"
_LOADER = "hookbus_model_loader"


def log_model(client: Any, run: Any, record: records.Model) -> str:
    """Each part is looked up before it is created, so a second attempt adds nothing."""
    identity = f"{run.run_id}-{record.id}"
    found = client.search_logged_models([run.experiment_id], f"tags.`{_RECORD_TAG}` = '{identity}'")
    model = (
        found[0]
        if found
        else client.create_logged_model(
            run.experiment_id,
            sanitize_name(record.name, forbidden=r"""[/:.%"']""", limit=250),
            source_run_id=run.run_id,
            tags={_RECORD_TAG: identity},
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        _lay_out(Path(folder), record, run.run_id, model.model_id)
        client.log_model_artifacts(model.model_id, folder)
    client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(run.run_id).outputs
    if not (outputs and any(each.model_id == model.model_id for each in outputs.model_outputs)):
        client.log_outputs(run.run_id, [LoggedModelOutput(model.model_id, record.step)])
    if record.registered_name is not None:
        _register(client, record, run.run_id, model.model_id)
    return f"models:/{model.model_id}"


def _lay_out(folder: Path, record: records.Model, run_id: str, model_id: str) -> None:
    shutil.copytree(record.path, folder / "data")
    (folder / "data" / "pickle_module_info.txt").write_text(
        "pickle"
    )  # It reads cloudpickle's output.
    loader = {"loader_module": "mlflow.pytorch", "config": {"device": None}}
    if (record.path / "predictor.pkl").exists():
        (folder / "code").mkdir()
        shutil.copyfile(Path(__file__).with_name("loader.py"), folder / "code" / f"{_LOADER}.py")
        loader = {"loader_module": _LOADER, "code": "code"}
    python, versions = (
        platform.python_version(),
        {"mlflow": mlflow.__version__, **record.requirements},
    )
    model = Model(run_id=run_id, model_id=model_id)
    model.add_flavor(
        "pytorch", model_data="data", pytorch_version=versions.get("torch", ""), code=None
    )
    model.add_flavor(
        "python_function",
        data="data",
        python_version=python,
        env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        **loader,
    )
    model.save(str(folder / "MLmodel"))
    pins = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    (folder / "requirements.txt").write_text("\n".join(pins))
    environments = {
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {"name": "model", "dependencies": [f"python={python}", "pip", {"pip": pins}]},
    }
    for name, content in environments.items():
        (folder / name).write_text(yaml.safe_dump(content))


def _register(client: Any, record: records.Model, run_id: str, model_id: str) -> None:
    name = sanitize_name(str(record.registered_name), forbidden="[/:]", limit=250)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"models:/{model_id}"
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    version = next((v for v in versions if (v.name, v.source) == (name, source)), None)
    version = version or client.create_model_version(name, source, run_id, model_id=model_id)
    for alias in set(record.aliases) - {"latest"}:  # MLflow keeps that one itself.
        client.set_registered_model_alias(name, alias, version.version)
