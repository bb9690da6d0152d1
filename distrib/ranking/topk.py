"""The exact best items of one rank's part of the catalogue, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distrib.data.sharing import ALONE, Sharing
from distrib.kernels.cpu import scan, team
from distrib.kernels.index import free_bytes
from distrib.models.scoring import Link, PairTerms

# Finalists beyond k, so that float32 seldom leaves a list in doubt.
MARGIN = 12
TILE_SCORES = {"cpu": 1 << 21, "cuda": 1 << 29}
_FEWEST_USERS_IN_TILE, _GROUP = 256, 32
_SCANNED_USERS = 1024

# The rows, columns and values of pair terms.
Entries = tuple[Tensor, Tensor, Tensor]
# For the CPU's kernel: the items, the link's number, and each item's place in the scan.
Packed = tuple[scan.Arrays, int, np.ndarray]


@dataclass(frozen=True)
class ItemIndex:
    """Column c scores scale[c] · link(user · vectors[c]) + bias[c] + its pair terms. A term of −inf leaves it out."""

    vectors: Tensor  # [n, D] float32, on the device
    link: Link
    scale: np.ndarray | None  # [n] float64
    bias: np.ndarray | None  # [n] float64
    column_of_item: np.ndarray  # int32, or −1
    compiled: bool = False  # scan with the CPU's kernel
    counts: np.ndarray | None = None  # [n]; the kernel is done sooner if it meets likely items first
    _packed: list[Packed] = field(default_factory=list, init=False)

    def best(self, users: Tensor, k: int, terms: Sequence[PairTerms] = ()) -> tuple[Tensor, Tensor]:
        """Columns and float64 scores [users, k], sorted by (score, column) and padded with −1 and −inf."""
        count, dim = self.vectors.shape
        if self.pack():
            found = self.scanned(users.numpy(), k, terms)
            return torch.from_numpy(found[0]), torch.from_numpy(found[1])
        columns = torch.full((len(users), k), -1, device=users.device)
        scores = torch.full_like(columns, -torch.inf, dtype=torch.float64)
        tile = self._tile
        step = max(1, tile // max(min(count, tile // _FEWEST_USERS_IN_TILE), min(count, k + MARGIN) * dim, 1))
        for start in range(0, len(users) if count else 0, step):
            rows = slice(start, start + step)
            entries = self._entries([each.of_rows(rows) for each in terms])
            columns[rows, :count], scores[rows, :count] = self._best(users[rows], k, entries, k + MARGIN)
        return columns.masked_fill_(scores == -torch.inf, -1), scores

    def pack(self, sharing: Sharing = ALONE) -> Packed | None:
        """What the CPU's kernel scans. Ranks that hold the same items may share the work, before their first `best`."""
        if not self._packed and self.compiled and len(self.vectors):
            counts = np.zeros(len(self.vectors)) if self.counts is None else self.counts
            places, packed = scan.pack(self.host_vectors, *self.host_terms, counts, sharing)
            place_of_item = np.append(places, np.int32(-1))[np.append(self.column_of_item, -1)]
            self._packed.append((packed, scan.LINKS.index(self.link), place_of_item))
        return next(iter(self._packed), None)

    def scanned(self, users: np.ndarray, k: int, terms: Sequence[PairTerms]) -> tuple[np.ndarray, np.ndarray]:
        """`best` in NumPy arrays, once the items are packed."""
        columns, scores = np.empty((len(users), k), np.int64), np.empty((len(users), k))
        cores = team.size() if len(users) > 16 else 1
        step = max(1, min(_SCANNED_USERS, -(-len(users) // cores)))

        def scan_rows(rows: slice) -> None:
            own = np.ascontiguousarray(users[rows])
            joined = _joined([each.of_rows(rows) for each in terms], len(own))
            scan.scan(own, *self._packed[0], joined, (columns[rows], scores[rows]))

        team.run(scan_rows, [[slice(start, start + step)] for start in range(0, len(users), step)])
        return columns, scores

    def pair_scores(self, users: Tensor, rows: Tensor, columns: Tensor, terms: Sequence[PairTerms] = ()) -> Tensor:
        """float64 scores of these (row of `users`, column) pairs."""
        step = max(1, self._tile // users.shape[1])
        parts = zip(rows.split(step), columns[:, None].split(step), strict=True)
        dense = torch.cat([self._exact(users[own], wanted) for own, wanted in parts])[:, 0]
        return dense + _sums(rows, columns, self._entries(terms))

    def all_scores(self, users: Tensor, terms: Sequence[PairTerms], dtype: torch.dtype) -> Tensor:
        """[users, columns], from inner products in float32."""
        (rows, columns, values), (scale, bias) = self._entries(terms), self._terms[dtype]
        scores = linked((users @ self.vectors.T).to(dtype), self.link)
        scores = (scores if self.scale is None else scores.mul_(scale)).add_(bias)
        return scores.view(-1).index_add_(0, rows * len(bias) + columns, values.to(dtype)).view_as(scores)

    def _best(self, users: Tensor, k: int, entries: Entries, count: int) -> tuple[Tensor, Tensor]:
        """float32 picks `count` finalists, and float64 ranks them. A list that could lack an item is made again."""
        finalists, rough = self._finalists(users, entries, count)
        finalists, rows = finalists.sort(1).values, torch.arange(len(users), device=users.device)
        columns, scores = keep_best(
            finalists, self._exact(users, finalists) + _sums(rows[:, None], finalists, entries), k
        )
        if count >= len(self.vectors):
            return columns, scores
        lowest, (owners, places, values) = rough.amin(1), entries
        sizes = (users.norm(dim=1) * self._largest[0] + self._largest[1]).index_add_(
            0, owners, values.abs().nan_to_num(posinf=0)
        )
        # The program that calls us may have allowed TF32, which keeps ten bits of each factor.
        is_tf32 = users.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        rounding = (users.shape[1] + 16) * 2.0**-23 + is_tf32 * 2.0**-9
        is_sure = (lowest == -torch.inf) | (lowest + sizes * rounding < scores[:, -1])
        doubtful = rows[~is_sure]
        for again in doubtful.split(max(1, len(users) // 8)) if len(doubtful) else ():
            own = torch.isin(owners, again)
            fewer = torch.searchsorted(again, owners[own]), places[own], values[own]
            columns[again], scores[again] = self._best(users[again], k, fewer, 8 * count)
        return columns, scores

    def _finalists(self, users: Tensor, entries: Entries, count: int) -> tuple[Tensor, Tensor]:
        (rows, columns, values), (scale, bias) = entries, self._terms[torch.float32]
        width = max(1, self._tile // len(users))
        finalists, best = rows.new_empty((len(users), 0)), users[:, :0]
        for start in range(0, len(self.vectors), width):
            tile = slice(start, start + width)
            if self.link == "identity" and self.scale is None:
                scores = torch.addmm(bias[tile], users, self.vectors[tile].T)
            else:
                scores = torch.addcmul(bias[tile], scale[tile], linked(users @ self.vectors[tile].T, self.link))
            # Terms of other tiles add 0, which keeps every shape known to the host.
            places = rows * scores.shape[1] + (columns - start) % scores.shape[1]
            scores.view(-1).index_add_(0, places, values.where(columns // width == start // width, 0))
            places = _promising(scores, count)
            best = torch.cat([best, scores.gather(1, places)], 1)
            best, kept = best.topk(min(count, best.shape[1]), sorted=False)
            finalists = torch.cat([finalists, places + start], 1).gather(1, kept)
        return finalists, best

    def _exact(self, users: Tensor, columns: Tensor) -> Tensor:
        scale, bias = self._terms[torch.float64]
        parts = columns.split(max(1, self._tile // max(1, users.numel())), 1)
        dots = torch.cat([(self.vectors[part] * users.double()[:, None]).sum(2) for part in parts], 1)
        return scale[columns] * linked(dots, self.link) + bias[columns]

    def _entries(self, terms: Sequence[PairTerms]) -> Entries:
        device, none = self.vectors.device, self._column_of_item[:0]
        entries = [(none, none, none.float())]
        for each in terms:
            offsets, items, values = (torch.asarray(part, device=device, copy=True) for part in each)
            rows = torch.repeat_interleave(offsets.diff(), output_size=len(items))
            columns = self._column_of_item[items]
            entries.append(
                (rows, columns.where(columns >= 0, items % len(self.vectors)), values.where(columns >= 0, 0))
            )
        rows, columns, values = map(torch.cat, zip(*entries, strict=True))
        return rows, columns, values.float()

    @cached_property
    def _tile(self) -> int:
        """Scores held at once. Ranking needs up to 32 bytes for each."""
        device = self.vectors.device
        return int(min(TILE_SCORES[device.type], max(free_bytes(device) / 32, TILE_SCORES["cpu"])))

    @cached_property
    def _column_of_item(self) -> Tensor:
        # The extra place is for an item of −1.
        return torch.from_numpy(np.append(self.column_of_item, -1)).to(self.vectors.device)

    @cached_property
    def host_vectors(self) -> np.ndarray:
        return self.vectors.contiguous().cpu().numpy()

    @cached_property
    def host_terms(self) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.vectors)
        return np.ones(count) if self.scale is None else self.scale, np.zeros(count) if self.bias is None else self.bias

    @cached_property
    def _terms(self) -> dict[torch.dtype, list[Tensor]]:
        kinds = torch.float32, torch.float64
        return {kind: [self.vectors.new_tensor(terms, dtype=kind) for terms in self.host_terms] for kind in kinds}

    @cached_property
    def _largest(self) -> tuple[Tensor, Tensor]:
        """No score's parts add up to more than the user's norm times the first, plus the second."""
        scale, bias = (terms.abs() for terms in self._terms[torch.float32])
        return (self.vectors.norm(dim=1) * scale).max(), (scale * (self.link != "identity") + bias).max()


def keep_best(items: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k highest scores; equal ones keep their order."""
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return items.gather(1, order[:, :k]), scores[:, :k]


def linked(dots: Tensor, link: Link) -> Tensor:
    if link == "identity":
        return dots
    return dots.relu() + (dots.abs().neg_().exp_().log1p_() if link == "softplus" else dots.clamp(max=0).exp_())


def _promising(scores: Tensor, count: int) -> Tensor:
    """Columns that hold each row's `count` best: those of the groups with the best maxima. It spares `topk`."""
    columns, groups = torch.arange(scores.shape[1], device=scores.device), scores.shape[1] // _GROUP
    if groups <= count:
        return columns.expand_as(scores)
    best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(count, sorted=False).indices
    members = best[:, :, None] + columns[: groups * _GROUP : groups]
    return torch.cat([members.flatten(1), columns[groups * _GROUP :].expand(len(scores), -1)], 1)


def _sums(rows: Tensor, columns: Tensor, entries: Entries) -> Tensor:
    """The sum of each (row, column)'s terms."""
    wanted, keys = (rows << 32) + columns, (entries[0] << 32) + entries[1]
    ordered = torch.cat([wanted.flatten().sort().values, wanted.new_full((1,), 2**62)])
    places = torch.searchsorted(ordered, keys)
    values = entries[2].double().where(ordered[places] == keys, 0)
    return values.new_zeros(len(ordered)).index_add_(0, places, values)[torch.searchsorted(ordered, wanted)]


def _joined(terms: Sequence[PairTerms], num_users: int) -> scan.Arrays:
    count = sum(len(each.items) for each in terms)
    offsets, start = np.empty((len(terms), num_users + 1), np.int64), 0
    items, values = np.empty(count, np.int32), np.empty(count, np.float32)
    for source, each in enumerate(terms):
        stop = start + len(each.items)
        offsets[source], items[start:stop], values[start:stop] = each.offsets + start, each.items, each.values
        start = stop
    return offsets, items, values
