"""The page of `hookbus show --html`, in a real browser."""

import math
import re
from pathlib import Path

import numpy as np

import hookbus
from hookbus._cli.charts import TOP
from hookbus.testing import Task
from support import processes
from support.browser import chromium
from support.rigs import ignite_rig

HOSTILE = "</title><script>document.title='ran'</script><img src=http://example.test/x> $a$ {{ 1 }}"


def test_two_runs_show_everything_and_text_stays_text(tmp_path):
    for name, rate in ((HOSTILE, 0.1), ("second", 0.01)):
        task = Task()
        task.lr, picture = rate, hookbus.Image(np.eye(8), caption=HOSTILE)
        rig, config = ignite_rig(task, tmp_path), {"lr": rate, HOSTILE: HOSTILE}
        with hookbus.Bus(
            plugins=[hookbus.Watch(2)], name=name, config=config, tags=[HOSTILE]
        ) as bus:
            bus.wrap(rig.trainer, **rig.wrap_options)
            hookbus.find_lr(rig.trainer, task.train_loader, num_iter=40, progress=False)
            rig.fit()
            table = hookbus.Table([[HOSTILE, picture]], columns=[HOSTILE, "picture"])
            bus.log({HOSTILE: math.nan, "picture": picture, "note": HOSTILE, "table": table})
            bus.log({"clip": hookbus.Audio(np.zeros(8000), 8000), "huge": 1.7e308})
    processes.hookbus_command("show", HOSTILE, "second", "--html", "page.html")
    with chromium() as page:
        page.goto(Path("page.html").resolve().as_uri())
        assert page.title().startswith(HOSTILE)
        assert (page.locator("script").count(), page.blocked) == (0, [])
        lines = page.locator('svg[aria-label="train/loss"] .line')
        assert lines.count() == 2 and lines.first.bounding_box()["width"] > 200
        assert page.locator('svg[aria-label="optim/lr"] .line').count() == 2
        assert page.locator('svg[aria-label="weights/0.weight"] path[opacity]').count() > 2
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        )
        page.wait_for_function("document.querySelector('audio').duration === 1")
        assert page.locator("pre").first.text_content() == HOSTILE
        assert (
            page.locator("details", has_text="Params that differ").locator("td").all_text_contents()
            == ["0.1", "0.01"] * 2
        )


def test_a_hundred_thousand_steps_stay_small_and_keep_their_spike():
    noise = np.random.default_rng(0).random((100_000, 10)).tolist()
    with hookbus.Bus() as bus:
        for step, row in enumerate(noise):
            bus.log({f"m{i}": 50.0 if step == 61_803 else x for i, x in enumerate(row)}, step)
    processes.hookbus_command("show", "latest", "--html", "page.html")
    assert Path("page.html").stat().st_size < 5e6
    paths = re.findall(r'class="line" d="([^"]*)"', Path("page.html").read_text())
    assert len(paths) == 10 and all(f" {TOP}L" in path for path in paths)
