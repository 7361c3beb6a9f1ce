import hookbus
from hookbus.testing import SinkSuite, Stored
from support import trackers


class BuiltIn(SinkSuite):
    def make_sink(self, folder):
        return trackers.sink(self.tracker, folder)

    def read_back(self, folder):
        found = trackers.read_one(self.tracker, folder)
        media = [*(name for _, name in found.media), *map(str, found.files)]
        return Stored(found.scalars, found.params, found.status, media)


class TestMLflow(BuiltIn):
    tracker = "mlflow"


class TestWandb(BuiltIn):
    tracker = "wandb"


class TestAim(BuiltIn):
    tracker = "aim"


class TestTensorBoard(BuiltIn):
    tracker = "tensorboard"


class TestTensorBoardAtAUrl(TestTensorBoard):
    def make_sink(self, folder):
        return hookbus.sink("tensorboard", log_dir=f"file://{folder}/runs")
