"""Reads runs back through each tracker's own reader."""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import hookbus

BIN = Path(sys.executable).parent


@dataclass
class Found:
    name: str = ""
    project: str | None = None
    status: str | None = None
    scalars: dict = field(default_factory=lambda: defaultdict(list))
    times: dict = field(default_factory=lambda: defaultdict(list))
    params: dict = field(default_factory=dict)
    tags: set = field(default_factory=set)
    media: dict = field(default_factory=lambda: defaultdict(list))
    """The steps of each (native type, name)."""
    files: list = field(default_factory=list)
    raw: object = None


def sink(tracker, folder):
    options = {
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
        "wandb": {"dir": folder},
        "aim": {"repo": folder},
        "tensorboard": {"log_dir": Path(folder, "runs")},
    }
    return hookbus.sink(tracker, **options[tracker])


def everything(name):
    return True


def read(tracker, place, only=everything):
    """Every run that the tracker has in a folder or at a URL. `only` picks metrics by name."""
    return READERS[tracker](place if "://" in str(place) else Path(place), only)


def read_one(tracker, folder):
    (found,) = read(tracker, folder)
    return found


def read_mlflow(where, only=everything):
    from mlflow import MlflowClient

    uri = where if isinstance(where, str) else f"sqlite:///{where}/mlflow.db"
    client, runs = MlflowClient(uri, uri), []
    experiments = {e.experiment_id: e.name for e in client.search_experiments()}

    def files(run_id, path=None):
        for item in client.list_artifacts(run_id, path):
            yield from files(run_id, item.path) if item.is_dir else [item.path]

    for run in client.search_runs(list(experiments)):
        info = run.info
        found = Found(info.run_name, experiments[info.experiment_id], info.status.lower())
        for name in filter(only, run.data.metrics):
            history = client.get_metric_history(info.run_id, name)
            for point in sorted(history, key=lambda point: (point.step, point.timestamp)):
                found.scalars[name].append((point.step, point.value))
                found.times[name].append(point.timestamp / 1000)
        found.params, found.tags = run.data.params, set(run.data.tags)
        found.files, found.raw = list(files(info.run_id)), (client, run)
        for path in found.files:
            if path.startswith("images/") and path.endswith(".png"):
                name, _, step, *_ = path.removeprefix("images/").split("+")
                found.media["image", name.replace("~", "/")].append(int(step))
        runs.append(found)
    return runs


def read_wandb(folder, only):
    runs = {}
    for file in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        found = runs.setdefault(file.name, Found(raw=[]))
        found.scalars = defaultdict(list, found.scalars)
        command = [BIN / "wandb", "leet", "inspect", "--json", file]
        for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines():
            _add_wandb_record(found, json.loads(line))
        found.scalars = {name: found.scalars[name] for name in filter(only, found.scalars)}
        found.files += [path for path in (file.parent / "files").rglob("*") if path.is_file()]
    return list(runs.values())


def _add_wandb_record(found, line):
    found.raw.append(line)
    kind = line["type"]
    record = line[kind]
    if kind == "run":
        found.name, found.project = record.get("display_name"), record.get("project")
        found.tags |= set(record.get("tags", ()))
    elif kind == "config":
        found.params.update(record.get("update", {}))
    elif kind == "exit":
        found.status = {0: "finished", 1: "failed", 255: "killed"}[record.get("exit_code", 0)]
    elif kind == "artifact":
        found.media["artifact", record["name"]].append(record)
    elif kind == "history":
        row = record["item"]
        media = {name.removesuffix("._type"): row[name] for name in row if name.endswith("._type")}
        for name, media_type in media.items():
            found.media[media_type, name].append(row.get("step"))
        for name, value in row.items():
            if name != "step" and not name.startswith(("_", *(f"{each}." for each in media))):
                found.scalars[name].append((row.get("step"), float(value)))
                found.times[name].append(row["_timestamp"])


def index_aim(folder):
    """Aim lists a run only once it is indexed. hookbus's sink does this itself."""
    import aim
    from aim.sdk.index_manager import RepoIndexManager

    repo = aim.Repo(str(folder))
    for run_hash in repo.list_all_runs():
        RepoIndexManager.get_index_manager(repo).index(run_hash)


def read_aim(folder, only):
    import aim

    repo, runs = aim.Repo(str(folder)), []
    for run in repo.iter_runs():
        found = Found(run.name, run.experiment, run.get(("hookbus", "status")), raw=run)
        found.params, found.tags = run[...], set(run.tags)
        found.files = list(run.artifacts)
        readers = {
            "metric": run.get_metric,
            "images": run.get_image_sequence,
            "audios": run.get_audio_sequence,
            "texts": run.get_text_sequence,
            "distributions": run.get_distribution_sequence,
            "figures": run.get_figure_sequence,
        }
        for kind, sequences in run.collect_sequence_info(tuple(readers), True).items():
            for about in (each for each in sequences if only(each["name"])):
                context = aim.storage.context.Context(about["context"])
                steps, (values, _, times) = readers[kind](about["name"], context).data.items_list()
                name = "/".join(filter(None, [about["context"].get("subset"), about["name"]]))
                if kind != "metric":
                    found.media[kind, name] += steps
                else:
                    found.scalars[name] += zip(steps, values, strict=True)
                    found.times[name] += times
        runs.append(found)
    repo.close()
    return runs


def read_tensorboard(folder, only):
    from tensorboard.backend.event_processing import event_accumulator
    from tensorboard.plugins.hparams import metadata

    runs, unlimited = [], event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    for run in sorted({file.parent for file in folder.glob("runs/**/events.out.tfevents.*")}):
        events = event_accumulator.EventAccumulator(
            str(run), unlimited, purge_orphaned_data=False
        ).Reload()
        found, tags = Found(run.name.rpartition("-")[0], raw=events), events.Tags()
        found.project = run.parent.name
        for name in filter(only, tags["scalars"]):
            found.scalars[name] = [(point.step, point.value) for point in events.Scalars(name)]
            found.times[name] = [point.wall_time for point in events.Scalars(name)]
        readers = {"images": events.Images, "audio": events.Audio, "histograms": events.Histograms}
        for kind, reader in {**readers, "tensors": events.Tensors}.items():
            for name in tags[kind]:
                found.media[kind, name.removesuffix("/text_summary")] = [
                    x.step for x in reader(name)
                ]

        def texts(name, events=events, tags=tags):
            tag = f"{name}/text_summary"
            logged = events.Tensors(tag) if tag in tags["tensors"] else []
            return [event.tensor_proto.string_val[0].decode() for event in logged]

        if metadata.SESSION_START_INFO_TAG in tags["tensors"]:
            content = events.SummaryMetadata(metadata.SESSION_START_INFO_TAG).plugin_data.content
            found.hparams = metadata.parse_session_start_info_plugin_data(content).hparams
        found.params = {k: v for text in texts("params") for k, v in json.loads(text).items()}
        found.tags = {tag for text in texts("tags") for tag in json.loads(text)}
        found.status = (texts("outcome") or ["running"])[-1]
        found.files = [path for path in run.glob("*/**/*") if path.is_file()]
        runs.append(found)
    return runs


READERS = {
    "mlflow": read_mlflow,
    "wandb": read_wandb,
    "aim": read_aim,
    "tensorboard": read_tensorboard,
}
TRACKERS = list(READERS)
