"""A model's weights, read as its method ranks with them."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from distrib import resources
from distrib.data.sharing import ALONE, Sharing
from distrib.data.user_histories import UserHistories
from distrib.errors import Diverged
from distrib.kernels.forms import use_numba
from distrib.kernels.index import free_bytes
from distrib.models.model import Model, is_plain
from distrib.models.scoring import ItemTerms, PairTerms, Read
from distrib.models.signals.history_rows import HistoryRows
from distrib.parallel.allocator import keep_freed_memory
from distrib.parallel.tables import Readable
from distrib.parallel.world import World
from distrib.ranking.fold_in import FoldIn
from distrib.ranking.topk import ItemIndex

Result = TypeVar("Result")

_ITEMS_AT_ONCE = 16384
# Of a GPU's or a node's memory, what the items' tables may take for ranking to hold them whole.
ITEMS_SHARE = 0.125
# Users × items. Below this the tensor form is done before the CPU's kernel has been compiled, or even loaded.
FEWEST_SCANNED = 1 << 23
NOT_FINITE = "the model holds a value that is not finite; train it again, with a lower method.rate if it diverged"


class Scorer:
    """All ranks call its functions together. Where it `divides_users`, a rank may read rows and users by itself."""

    def __init__(self, model: Model, tables: Readable, world: World, half_life: float | None) -> None:
        self.model, self.method, self.history, self.world = model, model.method, model.history, world
        self.half_life, self._tables = half_life, tables
        if world.device.type != "cpu":
            # Faulting each block's arrays in again would double the host's work on the users' histories.
            keep_freed_memory()
        self._end_time = self.history.end_time if self.method.reads_times else None
        with torch.no_grad():
            self._sources = model.vector_sources(tables.read)
        is_large = self.history.num_users * self.history.num_items >= FEWEST_SCANNED
        self._is_compiled = is_large and use_numba(world.device)
        self._fold_ins: dict[str, FoldIn] = {}
        # Then every rank scores all the items for its own users. Otherwise it scores its own items for all users.
        self.divides_users = world.size == 1 or all(world.gather(tables.reads_alone and self._items_fit()))
        self.blend, self._whole = self.method.blend, dict[str, Tensor]()
        # Whether one user's side is worked out without PyTorch; see arrays.py.
        self.takes_arrays = bool(
            self.blend and self.blend.takes_arrays and self.divides_users and use_numba(world.device)
        )
        if self.blend is not None:
            with self.history.divided(world.node):
                self.blend.prepare(world)
            self._whole = {name: self._every_item(name) for name in self.blend.history_tables if self.divides_users}

    @cached_property
    def rankable(self) -> np.ndarray:
        """The items that have a score, in the order that breaks ties."""
        return self.history.rankable if self.method.ranks_new_items else np.arange(self.history.num_items)

    @cached_property
    def is_rankable(self) -> np.ndarray:
        """By item code. The extra place is for −1."""
        return self.places >= 0

    @cached_property
    def places(self) -> np.ndarray:
        """Each item's in `rankable`, or −1."""
        return places_of(self.rankable, self.history.dataset.num_items + 1)

    def pick(self, table: str, items: Tensor) -> tuple[Tensor, Tensor]:
        if table in self._whole:
            return self._whole[table], items
        distinct, places = items.unique(return_inverse=True)
        return self.read_at(table, distinct.cpu().numpy()), places

    def rows_of(self, histories: UserHistories) -> HistoryRows:
        return HistoryRows.of(histories, self._end_time, self.world.device)

    def read_at(self, table: str, nodes: np.ndarray) -> Tensor:
        return self._sources[table](nodes)

    @cached_property
    def recent_counts(self) -> np.ndarray:
        """`popular`'s score for each warm item."""
        with self.history.divided(self.world.node):
            return self.history.decayed_counts(self.half_life)

    def user_vectors(self, users: np.ndarray, mode: str) -> Tensor:
        return self.user_terms(users, mode)[0]

    @torch.no_grad()
    def user_terms(
        self, users: np.ndarray, mode: str, extra: UserHistories | None = None, rows: HistoryRows | None = None
    ) -> tuple[Tensor, list[PairTerms]]:
        """Vectors and any pair terms, for users who are warm or have `extra` rows. `rows` are their `history_rows`."""
        method, terms = self.method, list[PairTerms]()
        users = users if extra is None else self._warm(users)
        if self.blend is not None:
            if len(users) == 1 and self.takes_arrays and rows is None:
                own, terms = self.terms_of_one(self._histories(users, extra))
                return torch.from_numpy(own), terms
            vectors, terms = self.blend.user_terms(self.pick, rows or self.history_rows(users, extra))
        elif method.ranks_by_history:
            histories = self._histories(users, extra)
            vectors = method.history_vectors(self.read_at, users, histories, mode).float()
            terms += filter(None, [method.pair_terms(self.read_at, users, histories, mode)])
        elif extra is None or not len(extra.items):
            vectors = self._own_vectors(mode, users)
        else:
            vectors = self.fold_in(mode).vectors(users, extra)
        # A sum is not finite if any of its terms is not.
        if not math.isfinite(sum(float(part.sum()) for part in (vectors, *(each.values for each in terms)))):
            raise Diverged(NOT_FINITE)
        return vectors, terms

    def terms_of_one(self, history: UserHistories) -> tuple[np.ndarray, list[PairTerms]]:
        """`user_terms` in NumPy arrays, where it `takes_arrays`."""
        assert self.blend is not None
        vectors, terms = self.blend.user_terms(self.pick, HistoryRows.in_arrays(history, self._end_time))
        if not math.isfinite(sum(part @ part for part in (vectors[0], *(each.values for each in terms)))):
            raise Diverged(NOT_FINITE)
        return vectors.astype(np.float32, copy=False), terms

    def history_rows(self, users: np.ndarray, extra: UserHistories | None) -> HistoryRows:
        return self.rows_of(self._histories(self._warm(users), extra))

    def fold_in(self, mode: str) -> FoldIn:
        if mode not in self._fold_ins:
            own, of_items = partial(self._own_vectors, mode), partial(self._item_vectors, mode)
            self._fold_ins[mode] = FoldIn(self.history, own, of_items)
        return self._fold_ins[mode]

    def item_index(self, items: np.ndarray, mode: str, sharing: Sharing = ALONE) -> ItemIndex:
        """Of this rank's own items. Ranks that name the same ones may share the work and the vectors."""
        own, vectors, filled = np.array_split(items, sharing.size)[sharing.rank], torch.empty(0), 0

        def fill(read: Read, chunk: np.ndarray) -> ItemTerms:
            # Joining the chunks afterwards would hold every vector twice.
            nonlocal vectors, filled
            terms = self.method.item_terms(read, chunk, mode)
            if not filled:
                vectors = terms.vectors.new_empty((len(own), terms.vectors.shape[1]), dtype=torch.float32)
            start, filled = filled, filled + len(chunk)
            return terms._replace(vectors=vectors[start:filled].copy_(terms.vectors))

        parts = self._in_chunks(own, fill)
        scale, bias = _join([part.scale for part in parts]), _join([part.bias for part in parts])
        finite = math.isfinite(vectors.sum())
        self._require(finite and all(terms is None or np.isfinite(terms).all() for terms in (scale, bias)))
        if sharing.size > 1:
            vectors = torch.from_dlpack(sharing.joined(vectors.numpy()))
            scale, bias = (None if terms is None else sharing.joined(terms) for terms in (scale, bias))
        columns = places_of(items, self.history.dataset.num_items)
        counts = self.history.item_counts.take(items, mode="clip")
        return ItemIndex(vectors, self.method.link(mode), scale, bias, columns, self._is_compiled, counts)

    def user_free_scores(self, items: np.ndarray, mode: str) -> np.ndarray | None:
        """Of items that every rank names alike."""
        own = self.world.share(items)
        scores = _join(self._in_chunks(own, lambda read, chunk: self.method.user_free_scores(read, chunk, mode)))
        if scores is None:
            return None
        self._require(bool(np.isfinite(scores).all()))
        return self.world.joined(scores)

    def item_traits(self) -> dict[str, np.ndarray]:
        """The method's reported values, for every warm item."""
        parts = self._in_chunks(self.world.share(np.arange(self.history.num_items)), self.method.item_traits)
        return {name: np.concatenate(self.world.gather(_join([part[name] for part in parts]))) for name in parts[0]}  # type: ignore[arg-type]

    def _every_item(self, table: str) -> Tensor:
        """The vectors of all the items that a history can hold. A node's ranks share one copy in its memory."""
        device, history = self.world.device, self.history
        if is_plain(self._sources[table]) and (whole := self._tables.whole(table)) is not None:
            return whole
        sharing = self.world.node if device.type == "cpu" else ALONE
        items = np.arange(history.dataset.num_items if history.catalog else history.num_items)
        own = torch.cat(self._in_chunks(np.array_split(items, sharing.size)[sharing.rank], lambda read, _: read(table)))
        return torch.from_dlpack(sharing.joined(own.numpy())) if sharing.size > 1 else own

    def _warm(self, users: np.ndarray) -> np.ndarray:
        return np.where(users < self.history.num_users, users, -1)

    def _histories(self, users: np.ndarray, extra: UserHistories | None) -> UserHistories:
        if extra is not None and users.max() < 0:
            return extra
        own = self.history.of_users(users)
        return own if extra is None else own.followed_by(extra)

    def _own_vectors(self, mode: str, users: np.ndarray) -> Tensor:
        return self.method.user_vectors(self._reader(users), users, mode).float()

    def _item_vectors(self, mode: str, items: np.ndarray) -> Tensor:
        return self.method.item_terms(self._reader(items), items, mode).vectors

    @torch.no_grad()
    def _in_chunks(self, items: np.ndarray, work: Callable[[Read, np.ndarray], Result]) -> list[Result]:
        # Reads may be collective, so every rank makes the same number.
        num_chunks = int(self.world.max(np.array([len(items)]))[0]) // _ITEMS_AT_ONCE + 1
        with self.history.divided(self.world.node):
            return [work(self._reader(chunk), chunk) for chunk in np.array_split(items, num_chunks)]

    def _items_fit(self) -> bool:
        width = sum(spec.dim for spec in self.model.specs if spec.side != "user" and not spec.frozen)
        world, size = self.world, 4 * width * len(self.rankable)
        if world.device.type == "cpu":
            return size <= ITEMS_SHARE * resources.most_host_bytes(world.local_size) * world.node.size
        return size <= ITEMS_SHARE * free_bytes(world.device)

    def _reader(self, nodes: np.ndarray) -> Read:
        return lambda table: self.read_at(table, nodes)

    def _require(self, finite: bool) -> None:
        if not all(self.world.gather(finite)):
            raise Diverged(NOT_FINITE)


def places_of(items: np.ndarray, num_items: int) -> np.ndarray:
    places = np.full(num_items, -1, np.int32)
    places[items] = np.arange(len(items))
    return places


def _join(parts: list[Tensor | None]) -> np.ndarray | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present).cpu().double().numpy() if present else None
