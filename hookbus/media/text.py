from hookbus import records
from hookbus._journal.lines import Writer
from hookbus._text.masking import mask_text
from hookbus.media.base import Media


class Text(Media):
    """Plain text. Credentials in it are masked."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text got a {type(text).__name__}. It accepts a str.")
        self._text = mask_text(text)

    def record(self, name: str, step: int, time: float, writer: Writer) -> records.Text:
        return records.Text(name, self._text, step=step, time=time)
