"""Values other than numbers that `bus.log` takes. Each checks and copies its data when made."""

from hookbus.media.audio import Audio
from hookbus.media.base import Media
from hookbus.media.histogram import Histogram
from hookbus.media.image import Image
from hookbus.media.table import Table
from hookbus.media.text import Text

__all__ = ["Audio", "Histogram", "Image", "Media", "Table", "Text"]
