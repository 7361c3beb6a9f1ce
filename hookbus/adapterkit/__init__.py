"""What an adapter is built from. docs/adapters.md describes each name."""

from hookbus._session.metric_names import split_phase
from hookbus.adapterkit._adapter import Adapter
from hookbus.adapterkit._attachment import adapter_of, close_when_abandoned
from hookbus.adapterkit._events import Events
from hookbus.adapterkit._guard import Relay, guarded, guarded_around
from hookbus.adapterkit._loaders import LoaderNames
from hookbus.adapterkit._outputs import OutputMetrics, loss_in
from hookbus.adapterkit._reporter import Reporter
from hookbus.adapterkit._search import RateSearch

__all__ = [
    "Adapter",
    "Events",
    "LoaderNames",
    "OutputMetrics",
    "RateSearch",
    "Relay",
    "Reporter",
    "adapter_of",
    "close_when_abandoned",
    "guarded",
    "guarded_around",
    "loss_in",
    "split_phase",
]
