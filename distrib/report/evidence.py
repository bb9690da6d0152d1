"""What a report has measured."""

from distrib.report.measure import Measured
from distrib.report.parts import Cell, pens_of
from distrib.report.scope import Scope


class Evidence:
    """Everything that was measured, and the pen that each candidate keeps throughout the page."""

    def __init__(self, scope: Scope, measured: list[Measured]) -> None:
        self.scope, self.measured = scope, measured
        self.by_name = {each.name: each for each in measured}
        self.pens = pens_of({each.name: each.candidate.baseline for each in measured})
        self.metric = f"NDCG@{scope.k}"

    def label(self, name: str, note: str = "") -> Cell:
        return Cell(name, note, pen=self.pens[name])
