import hashlib
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from hookbus.media.thinning import thin
from hookbus.sinkkit._names import path_name, shorten
from hookbus_mlflow.writer import key as mlflow_key
from hookbus_wandb.writer import key as wandb_key

names = st.text(max_size=300) | st.text("a./_ @\\\n", max_size=8)


@given(names, names)
def test_no_mapping_merges_two_names_not_even_with_a_stand_in(first, second):
    for fit in (path_name, mlflow_key, wandb_key):
        for other in (second, fit(first)):
            assert (fit(first) == fit(other)) == (first == other)


@given(names)
def test_a_mapped_name_is_valid_and_stays_in_its_folder(name):
    _validate_metric_name(mlflow_key(name))
    assert not wandb_key(name).startswith("_")
    assert Path("/run") in Path("/run", path_name(name)).resolve().parents


def test_the_mapping_is_stable_and_a_cut_is_visible():
    assert mlflow_key("val/acc") == "val/acc"
    assert mlflow_key("acc@1") == "acc_1__" + hashlib.sha256(b"acc@1").hexdigest()[:10]
    assert len(shorten("x" * 500, 64)) == 64 and "500 characters" in shorten("x" * 500, 64)


@given(st.integers(1, 5000), st.data())
def test_thinning_keeps_a_spike_a_dip_and_both_ends(count, data):
    values = [0.0] * count
    spike, dip = (data.draw(st.integers(0, count - 1)) for _ in "12")
    values[spike], values[dip] = 9.0, -9.0
    kept = set(thin(values, 50).tolist())
    assert {0, spike, dip, count - 1} <= kept and len(kept) <= 52
