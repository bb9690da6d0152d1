"""The items that other users had around the history's, within 50 rows either way. Recent rows count more."""

from torch import Tensor

from distrib.models.signals.cooccurrence import Counting, Window
from distrib.models.signals.counts import CountedSignal
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.signal import Term

_REACH = 50
_HALF_LIFE = 100  # in time scales


class Near(CountedSignal):
    name = "near"
    terms = (Term("near", 1.6, 1.2, 3.0),)

    def counting(self) -> Counting:
        count, scale = self.options.neighbours, self.options.time_scale
        return Counting(
            (Window("near", ((_REACH, _REACH, 1.0),), count, count),),
            source_power=0.7,
            target_power=0.5,
            smoothing=1,
            length_power=0.5,
            half_life=scale * _HALF_LIFE if scale and self.history.dataset.has_times else None,
            pairs_once=True,
        )

    def row_weights(self, rows: HistoryRows) -> Tensor:
        return rows.by_place.unsqueeze(0)
