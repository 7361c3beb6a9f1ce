"""Saves a learner with its transforms, so that it predicts from raw items."""

from pathlib import Path
from typing import Any

import cloudpickle

from hookbus import torchkit
from hookbus.torchkit import Snapshot


def export_learner(learn: Any, folder: Path) -> None:
    """Unlike `Learner.export`, this keeps the learner's optimizer, also if it fails."""
    if not hasattr(learn.dls.train.dataset, "new_empty"):
        return  # Plain torch data has no transforms, so the model alone predicts.

    # Nested, so that it is saved by value and loads without hookbus.
    def load(model_folder: Path) -> Any:
        from fastai.learner import load_learner

        learner = load_learner(model_folder / "learner.pkl")

        def predict(items: Any) -> Any:
            with learner.no_bar():
                loader = learner.dls.test_dl(items, num_workers=0)
                return learner.get_preds(dl=loader)[0].numpy()

        return predict

    undo = Snapshot()
    undo.keep_attributes(learn)
    try:
        learn.dls, learn.opt = learn.dls.new_empty(), None
        torchkit.save_pickled(learn, folder / "learner.pkl")
    finally:
        undo.restore()
    (folder / "predictor.pkl").write_bytes(cloudpickle.dumps(load))
