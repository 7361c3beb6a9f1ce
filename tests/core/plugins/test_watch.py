import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hookbus
from hookbus import Watch
from hookbus.testing import Task
from hookbus_torch import TorchLoop
from support.rigs import ignite_rig, lightning_rig
from support.runs import media, steps, stream, train, values


def watch_once(weight, gradient=None, **options):
    model = torch.nn.ParameterDict({"w": weight, "other": torch.ones(1)})
    model["w"].grad, model["other"].grad = gradient, torch.zeros(1)
    optimizer = torch.optim.SGD([{"params": [model["w"]]}, {"params": [model["other"]]}])
    optimizer.step = type(optimizer).profile_hook_step(lambda self: None).__get__(optimizer)
    with hookbus.Bus(plugins=[Watch(1, **options)], strict=True) as bus:
        for _ in bus.wrap(TorchLoop(model, optimizer)).train([0]):
            optimizer.step()
    return bus, {name: points[0][1] for name, points in stream(bus).items()}


def tensors():
    normal = torch.randn(300_000, generator=torch.Generator().manual_seed(0))
    yield from (
        normal.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    )
    yield normal[:24].reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
    yield normal[:1000].to(torch.float8_e4m3fn)
    yield normal[:1000:3]
    yield normal * 1e-3 + 1000
    yield normal * 1e37
    yield normal.double() * 1e-200
    yield torch.full((5,), 3.0)
    yield torch.tensor(0.0)
    yield torch.cat([normal[:99], torch.tensor([math.nan, math.inf, -math.inf])])


@pytest.mark.parametrize("tensor", tensors(), ids=lambda t: f"{t.dtype}{tuple(t.shape)}")
def test_statistics_match_a_float64_reference_and_the_histogram_is_within_one_percent(tensor):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    bus, found = watch_once(tensor)
    exact = tensor.double().flatten().numpy()
    finite = exact[np.isfinite(exact)]
    size = np.abs(finite).max() or 1
    unit = finite / size
    expected = [
        finite.min(),
        finite.max(),
        unit.mean() * size,
        unit.std() * size,
        np.linalg.norm(unit) * size,
    ]
    logged = [found[f"weights/w/{name}"] for name in ("min", "max", "mean", "std", "norm")]
    assert logged == pytest.approx(expected, rel=1e-8, abs=size * 1e-14)
    (histogram,) = media(bus, "weights/w")
    assert found["weights/w/nonfinite"] == histogram.nonfinite == exact.size - finite.size
    assert sum(histogram.counts) == finite.size
    reference = np.histogram(finite, histogram.edges)[0]
    if finite.min() < finite.max():
        assert np.abs(np.cumsum(reference - histogram.counts)).max() <= 0.01 * finite.size
    assert (
        torch.equal(state[0], torch.get_rng_state())
        and (state[1] == np.random.get_state()[1]).all()
    )


def test_a_look_needs_less_memory_than_the_largest_parameter():
    model = torch.nn.Sequential(*(torch.nn.Linear(640, 640) for _ in range(12)))
    model(torch.ones(640)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters())
    with hookbus.Bus(plugins=[Watch(1)], strict=True) as bus:
        for _ in bus.wrap(TorchLoop(model, optimizer)).train([0]):
            tracemalloc.start()
            optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert media(bus, "gradients/11.weight")
    assert peak < model[0].weight.nbytes


def test_sparse_complex_empty_huge_and_wholly_nan_tensors():
    sparse = torch.sparse_coo_tensor([[1, 1]], [[1.0, 2.0], [2.0, 2.0]], (5, 2))
    bus, found = watch_once(torch.zeros(5, 2), sparse)
    assert (
        found["gradients/w/mean"],
        found["gradients/w/min"],
        found["grad/norm"],
    ) == pytest.approx((0.7, 0, 5))
    assert media(bus, "gradients/w")[0].counts[0] == 8
    assert watch_once(torch.tensor([3 + 4j]))[1]["weights/w/norm"] == 5
    assert watch_once(torch.zeros(0))[1]["weights/w/nonfinite"] == 0
    assert (
        watch_once(torch.tensor([-1.7e308, 1.7e308], dtype=torch.float64))[1]["weights/w/std"]
        == 1.7e308
    )
    found = watch_once(torch.zeros(3), torch.full((3,), math.nan))[1]
    assert found["gradients/w/nonfinite"] == 3 and math.isnan(found["grad/norm"])


def test_the_filter_frozen_parameters_summary_and_graph(tmp_path):
    task = Task()
    task.model[0].bias.requires_grad_(False)
    everything = values(train(ignite_rig(task, tmp_path), Watch(8)), "grad/norm")
    task = Task()
    task.model[0].bias.requires_grad_(False)
    bus = train(
        ignite_rig(task, tmp_path),
        Watch(8, log="gradients", include="0.*", summary=True, graph=True),
    )
    watched = {name.rpartition("/")[0] for name in stream(bus) if name.endswith("/std")}
    assert watched == {"gradients/0.weight"}
    assert values(bus, "grad/norm") == everything
    assert media(bus, "model/summary")[0].rows[0] == ("(model)", "Sequential", "", 195, 179)
    assert "def forward" in media(bus, "model/graph")[0].text
    assert b"hookbus" not in pickle.dumps(task.model)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_norm_precedes_clipping_and_the_statistics_follow_it(algorithm, tmp_path):
    options = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm, "max_steps": 1}
    clipped = train(lightning_rig(Task(), tmp_path, **options), Watch(1))
    free = train(lightning_rig(Task(), tmp_path, max_steps=1), Watch(1))
    assert values(clipped, "grad/norm") == values(free, "grad/norm")
    name = "gradients/net.0.weight/max"
    assert values(clipped, name)[0] <= 0.01 < values(free, name)[0]


def test_a_compiled_model_is_one_graph_and_steps_between_samples_do_no_tensor_work():
    def operations(*plugins):
        task, graphs, counts = Task(noisy=False), [], []
        torch.compiler.reset()
        model = torch.compile(
            task.model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
        )
        optimizer = task.make_optimizer(model.parameters())

        class Counter(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                counts[-1] += 1
                return function(*args, **(kwargs or {}))

        with hookbus.Bus(plugins=plugins, strict=True) as bus:
            for x, y in bus.wrap(TorchLoop(model, optimizer)).train(task.train_loader):
                task.loss(model(x), y).backward()
                counts.append(0)
                with Counter():
                    optimizer.step()
        return bus, len(graphs), counts

    (_, _, plain), (bus, graphs, watched) = operations(), operations(Watch(4))
    assert graphs == 1
    assert [a != b for a, b in zip(plain, watched, strict=True)] == [False, False, False, True] * 2
    assert steps(bus, "weights/0.weight/norm") == [4, 8]


@pytest.mark.parametrize("option", [{"every": 0}, {"log": "all"}, {"bins": 999}, {"include": 3}])
def test_a_bad_option_is_named(option):
    with pytest.raises(hookbus.SetupError, match=f"{next(iter(option))} must be"):
        Watch(**option)
