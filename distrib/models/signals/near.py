"""The items that other users had around the history's, within 50 rows either way. Recent rows count more."""

from collections.abc import Iterable
from types import SimpleNamespace

from torch import Tensor

from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.models.signals.cooccurrence import Counting, Window
from distrib.models.signals.counts import CountedSignal, brought_up
from distrib.models.signals.history_rows import HistoryRows
from distrib.models.signals.popularity import default_time_scale
from distrib.models.signals.signal import Signal, Term

NEIGHBOURS = 256
_REACH = 50
_HALF_LIFE = 100  # in time scales


class Near(CountedSignal):
    name, takes_arrays = "near", True
    terms = (Term("near", 1.6, 1.2, 3.0),)

    def counting(self) -> Counting:
        count, scale = self.options.neighbours, self.time_scale
        return Counting(
            (Window("near", ((_REACH, _REACH, 1.0),), count, count),),
            source_power=0.7,
            target_power=0.5,
            smoothing=1,
            length_power=0.5,
            half_life=scale and scale * _HALF_LIFE,
            pairs_once=True,
        )

    def row_weights(self, rows: HistoryRows) -> Tensor:
        return rows.by_place[None]


def neighbours_of(history: History, signals: Iterable[Signal], ranks: Sharing) -> Near:
    """The one that the default counts with no option, which may be among a model's signals. All ranks call it."""
    options = SimpleNamespace(neighbours=NEIGHBOURS, time_scale=default_time_scale(History(history.dataset, ["train"])))
    for own in (signal for signal in signals if isinstance(signal, Near)):
        if (own.options.neighbours, own.time_scale) == (NEIGHBOURS, options.time_scale):
            return own
    near = Near(SimpleNamespace(options=options, history=history, sequences=None, reads_times=True))
    brought_up(None, [near], history, ranks)
    return near
