"""The comparison must fail for each kind of gap."""

import pytest

import hookbus
from parity.check import missing
from parity.native import Native


@pytest.mark.parametrize(
    ("native", "gaps"),
    [
        (Native({"eval/f1": [(1, 0.5), (2, 0.75)]}, {"plot": 1}, {"seed": 3}), 0),
        (Native({"eval/f1": [(1, 0.5), (2, 0.76)]}), 1),
        (Native({"eval/f1": [(1, 0.75), (2, 0.5)]}), 1),
        (Native({"eval/f1": [(2, 0.5)]}), 1),
        (Native({"train/f1": [(1, 0.5)], "eval/recall": [(1, 0.5)]}), 2),
        (Native(media={"plot": 2, "other": 1}), 2),
        (Native(params={"seed": 4, "width": 3}), 2),
    ],
)
def test_a_gap_is_found(native, gaps):
    with hookbus.Bus(config={"seed": 3}) as bus:
        bus.log({"val/f1": 0.5, "plot": hookbus.Image([[0, 1]])}, step=1)
        bus.log({"val/f1": 0.75}, step=2)
    assert len(missing(hookbus.read_run(bus.path), native, same_steps=True)) == gaps
