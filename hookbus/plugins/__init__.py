"""Features that are written once, against the lifecycle hooks. See docs/plugins.md."""

from hookbus.plugins.config_snapshot import ConfigSnapshot
from hookbus.plugins.early_stopping import EarlyStopping
from hookbus.plugins.log_model import LogModel
from hookbus.plugins.predictions import Predictions
from hookbus.plugins.throughput import Throughput
from hookbus.plugins.watch import Watch

__all__ = ["ConfigSnapshot", "EarlyStopping", "LogModel", "Predictions", "Throughput", "Watch"]
