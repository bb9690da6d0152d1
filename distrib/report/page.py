"""The page: one file, with no script and nothing to fetch."""

from itertools import groupby

import jinja2

from distrib.report import charts, log_sections, model_sections
from distrib.report.parts import Evidence
from distrib.report.verdict import Verdict

_SECTIONS = (
    model_sections.shift,
    model_sections.dial,
    model_sections.reach,
    model_sections.training,
    log_sections.movement,
    log_sections.papers,
)


def render(evidence: Evidence, verdict: Verdict) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distrib.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        dataset=evidence.scope.dataset,
        verdict=verdict,
        sections=[section for build in _SECTIONS if (section := build(evidence))],
        swatch=charts.swatch,
        by_size=lambda blocks: groupby(blocks, lambda block: block.size),
    )
