import argparse
import copy
import dataclasses
import enum
import math
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from omegaconf import OmegaConf

import hookbus
from hookbus import Bus, SetupError, hookimpl
from hookbus._journal import lines as journal
from hookbus.testing import RecordingSink, Task
from support import processes
from support.rigs import ignite_rig
from support.runs import steps, stream, train


def test_python_numpy_and_torch_scalars_reach_the_journal_before_the_call_returns():
    given = [1, 2.5, True, np.float32(0.5), np.int64(3), np.array([4.0]), np.bool_(True)]
    given += [torch.tensor(1.5, requires_grad=True), torch.tensor([2], dtype=torch.bfloat16)]
    given += [math.inf, -math.inf, 1e308]
    with Bus() as bus:
        bus.log(
            {str(index): value for index, value in enumerate(given)} | {"nan": math.nan},
            step=np.int64(7),
        )
        found = stream(bus)
        assert hookbus.read_run(bus.path).status == "running"
    assert math.isnan(found.pop("nan")[0][1])
    assert [points[0] for points in found.values()] == [
        (7, value) for value in (1, 2.5, 1, 0.5, 3, 4, 1, 1.5, 2, math.inf, -math.inf, 1e308)
    ]


@pytest.mark.parametrize(
    ("values", "step", "message"),
    [
        ({"ok": 1, "x": torch.ones(2, 3)}, None, r"'x' is a Tensor of shape \(2, 3\).*Histogram"),
        ({"x": None}, None, "'x' is a NoneType"),
        ({"x": 1j}, None, "'x' is a complex"),
        ({3: 1}, None, "name must be a str"),
        ([1], None, "takes a dict"),
        ({"x": 1}, 1.5, "step must be a whole number"),
        ({"x": 1}, 2**63, "step must be a whole number"),
    ],
)
def test_a_bad_value_is_refused_at_the_call(values, step, message):
    with Bus() as bus, pytest.raises((TypeError, ValueError), match=message):
        bus.log(values, step)
    assert stream(bus) == {}


@dataclasses.dataclass
class Nested:
    lr: float
    model: dict


class Settings(pydantic.BaseModel):
    lr: float
    model: dict


@pytest.mark.parametrize(
    "kind", [dict, Nested, Settings, argparse.Namespace, lambda **values: OmegaConf.create(values)]
)
def test_each_kind_of_config_gives_the_same_params(kind):
    with Bus(config=kind(lr=0.1, model={"sizes": [1, 2]}), tags=["cnn"]) as bus:
        bus.log_tags({"stage": 2})
    run = hookbus.read_run(bus.path)
    assert run.params == {"lr": 0.1, "model.sizes": [1, 2]}
    assert run.tags == {"cnn": "", "stage": "2"}


def test_odd_values_and_a_cycle_are_kept_and_the_config_is_unchanged():
    colour = enum.Enum("Colour", "RED")
    config = {"path": Path("a"), "enum": colour.RED, "dtype": torch.float16, "cls": torch.nn.ReLU}
    config |= {
        "nan": math.nan,
        "array": np.arange(2),
        "a.b": 1,
        "a": {"b": 2},
        "big": 2**70,
        "empty": {},
    }
    config["hydra"] = OmegaConf.create({"x": 1, "y": "${x}", "missing": "???", "bad": "${nope:1}"})
    config["self"], before = config, dict(config)
    with Bus(config=config) as bus:
        pass
    assert hookbus.read_run(bus.path).params == {
        "path": "a", "enum": "RED", "dtype": "torch.float16", "cls": "ReLU", "nan": "nan",
        "array": [0, 1], "a.b": 1, "a.b_": 2, "big": str(2**70), "empty": "{}", "hydra.x": 1,
        "hydra.y": 1, "hydra.missing": "???", "hydra.bad": "${nope:1}", "self": "<cycle>",
    }  # fmt: skip
    assert all(config[name] is value for name, value in before.items())


def test_oversized_configs_are_refused_at_the_stated_limits():
    deep, wide = {}, [0]
    for _ in range(40):
        deep = {"a": deep}
    for _ in range(30):
        wide = [wide, wide]
    for config, message in [
        (deep, "32 levels"),
        ({"a": wide}, "100,000 values"),
        ({"a": "x" * 10**7}, "characters"),
        ([1], "must be a dict"),
    ]:
        with pytest.raises(SetupError, match=message):
            Bus(config=config)


def test_a_changed_param_keeps_every_value():
    with Bus() as bus:
        for value in (1, 1, 2, 2, 1):
            bus.log_params({"epochs": value})
    assert hookbus.read_run(bus.path).params == {"epochs": 1, "epochs.v2": 2, "epochs.v3": 1}


class Misspelt:
    @hookimpl
    def epoch_ended(self): ...


class Undecorated:
    def epoch_end(self): ...


class WrongArgument:
    @hookimpl
    def epoch_end(self, trainer): ...


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bus(["mlfow"]), "Unknown sink 'mlfow'. Did you mean 'mlflow'"),
        (lambda: Bus("mlflow"), r'sinks=\["name"\]'),
        (lambda: hookbus.sink("mlflow", uri="x"), "Unknown option 'uri'.*tracking_uri"),
        (lambda: hookbus.sink("mlflow", tracking_uri="localhost:5000"), "http://localhost:5000"),
        (lambda: hookbus.sink("wandb", mode="sometimes"), "mode must be 'online'"),
        (lambda: hookbus.sink("aim", repo=object()), "cannot be sent to its process"),
        (lambda: Bus([Misspelt()]), "epoch_ended is not a hook"),
        (lambda: Bus([RecordingSink]), r"Pass an instance: RecordingSink\(\)"),
        (lambda: Bus(plugins=[Misspelt()]), "Did you mean 'epoch_end'"),
        (lambda: Bus(plugins=[Undecorated()]), "Add @hookbus.hookimpl"),
        (lambda: Bus(plugins=[WrongArgument()]), "trainer"),
        (lambda: Bus(plugins=[RecordingSink()]), "sink hooks in sinks="),
        (lambda: Bus(plugins=["wach"]), "Did you mean 'watch'"),
        (lambda: Bus(tags="cnn"), "tags must be a list"),
        (lambda: Bus(close_timeout=0), "close_timeout must be"),
        (lambda: Bus().wrap(torch.nn.Linear(1, 1)), "No adapter accepts torch.nn.*TorchLoop"),
    ],
)
def test_a_set_up_mistake_raises_at_once_and_shows_the_fix(build, message):
    with pytest.raises(SetupError, match=message):
        build()
    assert not Path(".hookbus").exists()


def test_a_missing_tracker_names_its_extra_or_why_there_is_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "aim", None)
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    with pytest.raises(SetupError, match=r'pip install "\.\[aim\]"'):
        Bus(["aim"])
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    with pytest.raises(SetupError, match=r"no wheels past Python 3\.12"):
        Bus(["aim"])


def test_plugins_run_in_the_given_order_and_a_broken_wrapper_harms_nothing(tmp_path):
    calls = []

    class Named:
        def __init__(self, name):
            self.name = name

        @hookimpl
        def fit_start(self):
            calls.append(self.name)

    class Wrapper:
        @hookimpl(wrapper=True)
        def fit_start(self):
            calls.append("before")
            yield
            raise OSError("after")

    bus = train(ignite_rig(Task(), tmp_path), Named("a"), Wrapper(), Named("b"), strict=False)
    assert calls == ["before", "a", "b"]
    assert hookbus.read_run(bus.path).faults == ["Wrapper.fit_start: OSError: after"]
    with pytest.raises(OSError, match="after"):
        train(ignite_rig(Task(), tmp_path), Wrapper())


def test_a_hook_may_give_its_arguments_defaults(tmp_path):
    class Lenient:
        seen = "nothing"

        @hookimpl
        def fit_end(self, loop, error="not given"):
            self.seen = error

    train(ignite_rig(Task(), tmp_path), plugin := Lenient(), strict=False)
    assert plugin.seen is None


def test_a_step_is_one_line_and_what_a_hook_logs_is_on_disk_at_once(tmp_path):
    class Probe:
        @hookimpl
        def step_end(self, loop):
            loop.log_later({"later": 1.0}, lambda values, step: values)
            loop.log_later({}, lambda values, step: 1 / 0)
            if loop.step == 2:
                loop.log_later({"later": 2.0}, lambda values, step: values)
                loop.bus.log({"now": 3.0})
                self.on_disk = stream(loop.bus)

    bus = train(ignite_rig(Task(), tmp_path), probe := Probe(), strict=False)
    assert probe.on_disk["later"] == [(1, 1.0), (2, 1.0), (2, 2.0)]
    assert probe.on_disk["now"] == [(2, 3.0)]
    (line,) = [r for r, _ in journal.read(bus.path) if r.kind == "scalars" and r.step == 3]
    assert {"train/loss", "optim/lr", "later"} <= line.values.keys()
    assert steps(bus, "train/loss") == list(range(1, bus.step + 1))


def test_the_users_own_epoch_does_not_move_a_resumed_run(tmp_path):
    first = train(ignite_rig(Task(), tmp_path))
    with Bus(resume=first.id) as bus:
        bus.log({"epoch": 70.0}, step=1)
    second = train(ignite_rig(Task(), tmp_path), resume=first.id)
    assert steps(second, "train/loss") == list(range(1, 2 * first.step + 1))
    epochs = dict(stream(second)["epoch"])
    assert epochs[first.step + 1] == epochs[first.step] + 1


def test_the_environment_turns_sinks_and_plugins_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKBUS_SINKS", "tensorboard, tensorboard")
    monkeypatch.setenv("HOOKBUS_PLUGINS", "throughput")
    monkeypatch.setenv("HOOKBUS_DIR", "elsewhere")
    bus = train(ignite_rig(Task(), tmp_path))
    assert bus.path.parent == tmp_path / "elsewhere"
    assert steps(bus, "throughput/samples_per_second") == [8, 16]
    assert len(list(tmp_path.glob("runs/*/events.*"))) == 1


def test_wrapping_again_in_the_one_line_form_closes_the_first_run(tmp_path):
    rig, first, second = ignite_rig(Task(), tmp_path), RecordingSink(), RecordingSink()
    for sink in (first, second):
        assert hookbus.wrap(rig.trainer, sinks=[sink], **rig.wrap_options) is rig.trainer
        rig.fit()
    assert (first.status, second.status) == ("finished", None)
    hookbus.bus_of(rig.trainer).close()
    assert len(first.scalars["train/loss"]) == len(second.scalars["train/loss"]) == 16


def test_a_closed_bus_says_how_to_go_on_and_an_open_one_cannot_be_resumed():
    with Bus(name="twice") as bus:
        bus.log({"x": 1})
        with pytest.raises(hookbus.RunError, match="still open"):
            Bus(resume="twice").log({"x": 2})
    with pytest.raises(hookbus.RunError, match="resume="):
        bus.log({"x": 3})
    assert bus.close() is True


def test_a_copy_of_a_bus_cannot_damage_its_run():
    with Bus() as bus:
        assert copy.deepcopy(bus) is bus
        clone = pickle.loads(pickle.dumps(bus))
        clone.log({"x": 1})
        clone.close()
        bus.log({"x": 2})
    assert stream(bus) == {"x": [(0, 2)]}


def test_threads_and_two_buses_log_at_once():
    def work(name):
        for step in range(500):
            for bus in buses:
                bus.log({name: step}, step)

    sinks = [RecordingSink(), RecordingSink()]
    buses = [Bus([sink], strict=True) for sink in sinks]
    threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for bus, sink in zip(buses, sinks, strict=True):
        bus.close()
        assert sink.scalars == {name: [(step, step) for step in range(500)] for name in "abcd"}


def test_the_core_and_an_open_bus_import_no_framework_or_tracker():
    processes.run("""
        import sys
        import hookbus
        with hookbus.Bus(["tensorboard", "wandb"], [hookbus.Watch(), hookbus.LogModel()]) as bus:
            bus.log({"x": 1})
        hookbus.Bus(["mlflow", "aim"]), hookbus.find_lr
        heavy = "torch matplotlib fastai lightning ignite transformers mlflow wandb aim tensorboard"
        assert not sys.modules.keys() & set(heavy.split()), sys.modules.keys() & set(heavy.split())
    """)
