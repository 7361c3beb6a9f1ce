import math
import wave

import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from hookbus import Audio, Bus, Histogram, Image, Table, Text
from support.runs import media

RGB = np.arange(6 * 5 * 3, dtype=np.uint8).reshape(6, 5, 3)


def logged(value):
    with Bus(strict=True) as bus:
        bus.log({"x": value})
    (record,) = media(bus, "x")
    return record


def pixels(data):
    return np.asarray(PIL.Image.open(logged(Image(data)).path))


def test_every_form_of_one_picture_gives_the_same_pixels():
    PIL.Image.fromarray(RGB).save("picture.bmp")
    first = torch.from_numpy(RGB).permute(2, 0, 1)
    forms = [
        RGB,
        RGB / 255,
        RGB.astype(int),
        first,
        first.numpy(),
        first[None],
        RGB[None],
        "picture.bmp",
    ]
    for form in [*forms, (first / 255).half().requires_grad_(), PIL.Image.fromarray(RGB)]:
        assert (pixels(form) == RGB).all()
    for grey in (RGB[..., 0], RGB[..., :1], first[:1]):
        assert (pixels(grey) == RGB[..., 0]).all()


def test_a_batch_is_a_grid_and_odd_values_are_stretched():
    assert (pixels(np.stack([RGB] * 3))[6:, :5] == RGB).all()
    assert pixels(np.array([[-2.0, 0.0], [2.0, math.nan]])).tolist() == [[0, 128], [255, 0]]
    assert pixels(np.eye(2, dtype=bool)).tolist() == [[255, 0], [0, 255]]
    assert pixels(Figure(figsize=(2, 1), dpi=50)).shape == (50, 100, 4)


def test_values_are_those_at_the_call(tmp_path):
    tensor, file = torch.zeros(2, 2), tmp_path / "folder" / "weights.bin"
    image = Image(tensor, caption=7)
    tensor += 1
    file.parent.mkdir()
    file.write_text("old")
    (file.parent / "loop").symlink_to(file.parent)
    with Bus(strict=True) as bus:
        bus.log({"x": image})
        bus.log_artifact(file, "file", type="model", aliases=["best"])
        bus.log_artifact(".", "everything")
        file.write_text("new")
    (picture,), (copy,), (folder,) = (media(bus, name) for name in ("x", "file", "everything"))
    assert (picture.caption, np.asarray(PIL.Image.open(picture.path)).max()) == ("7", 0)
    assert (copy.path.read_text(), copy.type, copy.aliases) == ("old", "model", ("best",))
    assert [path.name for path in folder.path.rglob("*")] == ["folder", "weights.bin"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("channels_first", [True, False])
def test_audio_keeps_its_channels_and_is_turned_down_not_clipped(dtype, channels_first):
    clip = torch.tensor([[0, 1, -2.0], [0.5, 0, 0]], dtype=dtype)
    with wave.open(str(logged(Audio(clip if channels_first else clip.T, 8000)).path)) as file:
        samples = np.frombuffer(file.readframes(9), np.int16).reshape(-1, file.getnchannels())
        assert file.getframerate() == 8000
    assert pytest.approx(clip.double().numpy() / 2, abs=1e-4) == samples.T / 32767


@given(st.lists(st.floats(), min_size=1, max_size=30), st.integers(1, 70))
def test_a_histogram_counts_every_value_once(values, bins):
    record = Histogram(values, bins).record("x", 0, 0.0, None)
    finite = [value for value in values if math.isfinite(value)]
    assert (sum(record.counts), record.nonfinite) == (len(finite), len(values) - len(finite))
    assert all(record.low <= value <= record.high for value in finite)
    assert all(map(math.isfinite, record.edges))


def test_every_form_of_one_table_gives_the_same_rows():
    columns = {"n": [1, 2], "text": ["1.5", "true"]}
    rows = [{"n": np.int64(1), "text": "1.5"}, {"n": torch.tensor(2), "text": "true"}]
    tables = [Table(columns), Table(pandas.DataFrame(columns)), Table(rows)]
    for table in [*tables, Table([(1, "1.5"), (2, "true")], columns=["n", "text"])]:
        record = logged(table)
        assert (record.columns, record.rows) == (("n", "text"), ((1, "1.5"), (2, "true")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Image(np.zeros((5, 6, 7))), r"shape \(5, 6, 7\).*\(C, H, W\)"),
        (lambda: Image(np.zeros((2, 2), complex)), "dtype complex128"),
        (lambda: Image(np.zeros((0, 3))), "empty"),
        (lambda: Image(None), "got a NoneType"),
        (lambda: Image("absent.png"), "absent.png"),
        (lambda: Image(__file__), "as a picture"),
        (lambda: Audio(np.zeros((20, 30)), 8000), r"shape \(20, 30\).*8 channels"),
        (lambda: Audio(np.zeros(4, int), 8000), "dtype int64"),
        (lambda: Audio(np.zeros(4), 0), "sample_rate 0"),
        (lambda: Text(b"x"), "got a bytes"),
        (lambda: Histogram(["a"]), "dtype <U1"),
        (lambda: Histogram([1], bins=513), "bins must be"),
        (lambda: Table([[1, 2]], columns=["a"]), "row 0"),
        (lambda: Table([[1]]), "without columns"),
        (lambda: Table({"a": [1], "b": []}), "one length"),
        (lambda: Table(([n] for n in range(10**9)), columns=["a"]), "200,000 rows"),
        (lambda: Bus().log_artifact("absent.pt"), "absent.pt"),
        (lambda: Bus().log_artifact(__file__, aliases="best"), "aliases must be a list"),
    ],
)
def test_bad_input_says_what_arrived_and_what_is_accepted(build, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        build()
