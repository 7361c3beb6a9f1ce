"""Finds MLflow's run and routes records to it. MLflow is imported by the courier alone."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from hookbus import Connection, Destination, Rejected, hookimpl
from hookbus.records import Header, Record, RunStatus
from hookbus.sinkkit import expect, expect_text, require, shorten

_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "killed": "KILLED"}
_RUN_TAG = "hookbus.run_id"
_SCHEMES = ("", "file", "http", "https", "sqlite", "postgresql", "mysql", "mssql", "databricks")
# The courier does the retrying, and reports each failure as it happens.
_FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "25"}


class MLflowSink:
    """
    Args:
        tracking_uri: The default is `MLFLOW_TRACKING_URI`, or else `mlflow.db` here.
        experiment: The default is the bus's project, or else MLflow's own choice.
        run_id: A run to join and leave open. The default is the active run, if there is one.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_id: str | None = None,
    ) -> None:
        require("mlflow", extra="mlflow")
        expect_text(tracking_uri=tracking_uri, experiment=experiment, run_id=run_id)
        if tracking_uri is not None:
            scheme = urlsplit(tracking_uri).scheme.partition("+")[0]
            valid = scheme in _SCHEMES or "://" in tracking_uri or scheme == "arn"
            wanted = 'a URI such as "http://localhost:5000" or "sqlite:///mlflow.db"'
            expect("tracking_uri", scheme + ":...", valid, wanted)
        self._uri, self._experiment, self._joined = tracking_uri, experiment, run_id

    @hookimpl
    def sink_locate(self) -> Destination:
        # `set_tracking_uri` and `set_experiment` leave their values in the environment.
        ambient = _absolute(os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db")
        self._uri = _absolute(self._uri or ambient)
        if self._joined is None and self._uri == ambient:
            active = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules else None
            self._joined = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        joined = {"run_id": self._joined} if self._joined else {}
        return Destination({"tracking_uri": self._uri, **joined})

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any], isolated: bool) -> Connection:
        if isolated:
            os.environ.update(
                _FAIL_FAST | {k: os.environ[k] for k in _FAIL_FAST if k in os.environ}
            )
        from hookbus_mlflow.writer import RunWriter

        uri = self._uri or _absolute(f"{_SQLITE}mlflow.db")
        if isolated or "@" in uri:  # MLflow would print the link with its password.
            os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        self._client = client = _connect(uri)
        if self._joined is None and "run_id" not in state:
            state["run_id"] = self._find_or_create(run)
        existing = client.get_run(self._joined or state["run_id"])
        self._run_id = existing.info.run_id
        if self._joined is None and existing.info.status != "RUNNING":
            client.update_run(self._run_id, status="RUNNING")
        self._writer = RunWriter(client, existing)
        if uri.startswith("http"):
            experiment = existing.info.experiment_id
            return Connection(f"{uri.rstrip('/')}/#/experiments/{experiment}/runs/{self._run_id}")
        return Connection(f"mlflow ui --backend-store-uri {shlex.quote(uri)}")

    def _find_or_create(self, run: Header) -> str:
        """The tag finds a run whose creation succeeded, but whose reply was lost."""
        client, name = self._client, self._experiment or run.project
        experiment_id = None if name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        name = name or (None if experiment_id else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        if name:
            experiment = client.get_experiment_by_name(name)
            experiment_id = (
                experiment.experiment_id if experiment else client.create_experiment(name)
            )
        experiment_id, tag = experiment_id or "0", quote(run.run_id, safe="")
        found = client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{tag}'", max_results=1)
        created = (
            found[0]
            if found
            else client.create_run(
                experiment_id, int(run.time * 1000), {_RUN_TAG: tag}, shorten(run.name, 250)
            )
        )
        return str(created.info.run_id)

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._writer.write(records)
        except MlflowException as error:
            # A deleted run gives the same code, but restoring it makes every record welcome.
            if error.error_code == "INVALID_PARAMETER_VALUE" and self._writer.is_active():
                raise Rejected(error.message) from error
            raise

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        if self._joined is None and status != "running":
            self._client.set_terminated(self._run_id, _STATUSES[status], self._writer.ended)


def _absolute(uri: str) -> str:
    if uri.startswith(_SQLITE) and not uri.startswith(f"{_SQLITE}/"):
        folder = os.getcwd().replace("%", "%25").replace("?", "%3F")
        return f"{_SQLITE}{folder}/{uri.removeprefix(_SQLITE)}"
    return os.path.abspath(uri) if ":" not in uri and uri != "databricks" else uri


def _connect(uri: str) -> Any:
    from filelock import FileLock
    from mlflow import MlflowClient

    if not uri.startswith(_SQLITE):
        return MlflowClient(uri, uri if uri.startswith("http") else None)
    # Two processes that create one database at once leave it half migrated.
    database = Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0]))
    with FileLock(database.with_name(f".{database.name}.lock")):
        return MlflowClient(uri, uri)
