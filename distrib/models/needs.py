"""What a model says of its own memory, from counts alone, so that a job can be planned without its data."""

from collections.abc import Mapping
from typing import NamedTuple

from distrib.data.dataset import Side


class Sizes(NamedTuple):
    rows: int  # of one rank's step, padding included
    groups: int  # of one rank's step
    nodes: Mapping[Side, int]
    num_rows: int  # of the log


class Needs(NamedTuple):
    """On one rank."""

    lookups: dict[str, int]  # by table, the ids of a step, repeats included
    step_floats: int = 0  # what the loss and the backbone work in, besides the looked-up rows
    ranking_floats: int = 0  # what ranking holds whole on every rank
    item_width: int = 0  # of an item's vector in ranking
    index_bytes: int = 0  # on the host, besides mapped files
    gpu_bytes_a_row: int = 8  # of the log, that a draw reads on a GPU; by default the seen mask's
    history_bytes_a_row: int = 0  # of the log, where the users' rows are put in order for a draw or for counting
    counted_entries: tuple[int, ...] = ()  # of each counted table, at most
