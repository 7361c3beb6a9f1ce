"""A run as users read it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hookbus._journal.contents import Contents, read_contents
from hookbus._journal.finding import find_run
from hookbus.errors import require

if TYPE_CHECKING:
    import pandas


class Run(Contents):
    """Holds everything that is in a run's folder."""

    @property
    def stop_reason(self) -> str | None:
        """Why `loop.stop` last ended a fit of this run, if it did."""
        return self.tags.get("stop_reason")

    def to_dataframe(self) -> pandas.DataFrame:
        """A row for each step and a column for each metric. A repeated step has its last value."""
        require("pandas", extra="pandas")
        import pandas

        columns = {}
        for name, series in self.scalars.items():
            column = pandas.Series(series.values, index=series.steps, dtype=float)
            columns[name] = column[~column.index.duplicated(keep="last")]
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def __repr__(self) -> str:
        return f"<hookbus.Run {self.name!r}, {self.status} at step {self.step}, in {self.path}>"

    def _repr_html_(self) -> str:
        from hookbus._cli.page import notebook_frame

        return notebook_frame(self)


def read_run(run: str | os.PathLike[str]) -> Run:
    """Read a run, live or not, by its path, id prefix or name, or as "latest"."""
    return Run(**vars(read_contents(find_run(run))))
