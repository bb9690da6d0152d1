"""A page: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import jinja2

from distrib.data.dataset import Dataset
from distrib.report import charts
from distrib.report.elements import Section
from distrib.report.summary import Summary


@dataclass(frozen=True)
class Page:
    kind: str
    summary: Summary
    sections: Sequence[Section]
    dataset: Dataset

    def html(self) -> bytes:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("distrib.report", "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        text = environment.get_template("page.html").render(
            **vars(self), swatch=charts.swatch, by_size=lambda blocks: groupby(blocks, lambda block: block.size)
        )
        # A folder's name need not be valid UTF-8.
        return text.encode(errors="replace")
