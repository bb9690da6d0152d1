"""Each method's loss and score as its paper writes them: a row at a time, in float64, with dense matrices.

Only the random draws come from the code under test. Counts, masks, clicks and the graph come from the dataset's rows.
"""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import sigmoid, tanh

SIDES = ("user", "item")


class Facts:
    """The training split, as plain Python."""

    def __init__(self, dataset):
        rows = pq.read_table(dataset.path / "rows.parquet").to_pylist()
        rows = [SimpleNamespace(**row) for row in rows if row["split"] == 0]
        liked = [row for row in rows if row.liked]
        self.seen = {(row.user, row.item) for row in rows}
        self.pairs = {(row.user, row.item) for row in liked}
        self.counts = {side: Counter(getattr(row, side) for row in liked) for side in SIDES}
        self.n = self.counts["item"]
        self.start, self.end = min(row.time for row in rows), max(row.time for row in rows)
        self.clicks = defaultdict(list)
        for row in liked:
            self.clicks[row.item].append(row.time)

    def adjacency(self):
        num_users = len(self.counts["user"])
        matrix = torch.zeros([num_users + len(self.n)] * 2, dtype=torch.float64)
        for user, item in self.pairs:
            matrix[user, num_users + item] = matrix[num_users + item, user] = 1
        degrees = matrix.sum(1)
        return matrix / torch.outer(degrees, degrees).sqrt()


class Book:
    """A model's weights. `leaves` has the tables and the dense state; `book[table]` has a vector for each node."""

    def __init__(self, facts, options, leaves):
        self.facts, self.options, self.leaves = facts, options.method, leaves
        self.group_size = options.train.group_size
        self._vectors = dict(leaves)
        for side in SIDES:
            if f"popularity_{side}" in leaves:
                counts = facts.counts[side]
                categories = sorted(set(counts.values()))
                rows = [categories.index(counts[node]) for node in range(len(counts))]
                self._vectors[f"popularity_{side}"] = leaves[f"popularity_{side}"][rows]
        if options.backbone.name != "mf":
            assert options.backbone.name == "lightgcn", "the textbook lacks this backbone"
            adjacency = facts.adjacency()
            layers = [torch.linalg.matrix_power(adjacency, power) for power in range(options.backbone.layers + 1)]
            for prefix in ENCODERS.get(options.method.name, [""]):
                users, items = self[prefix + "user"], self[prefix + "item"]
                mixed = torch.stack(layers).mean(0) @ torch.cat([users, items])
                self._vectors[prefix + "user"], self._vectors[prefix + "item"] = mixed.split([len(users), len(items)])

    def __getitem__(self, table):
        return self._vectors[table]


def rows_of(rows, draw):
    """The step's real rows: u, i, the time t, its drawn negatives, and what else was drawn for it."""
    found = []
    for group, place in zip(*np.nonzero(rows.weights.numpy()), strict=True):
        row = SimpleNamespace(group=group, u=int(rows.users[group, place]), i=int(rows.items[group, place]))
        row.t, row.epoch = None if rows.times is None else int(rows.times[group, place]), int(rows.epoch)
        shared = "negative" in draw
        row.negatives = (draw["negative"].codes[group] if shared else draw["items"].codes[group, place, 1:]).tolist()
        for name in {"other_user", "other_item", "is_uniform"} & set(draw):
            setattr(row, name, getattr(draw[name], "codes", draw[name])[group, place].item())
        found.append(row)
    return found


# The pieces.


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def softplus(x):
    return torch.log(1 + torch.exp(x))


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def cosine(left, right):
    return (unit(left) * unit(right)).sum(-1)


def join(*halves):
    return torch.cat(halves, -1)


def unseen(book, row):
    return [j for j in row.negatives if (row.u, j) not in book.facts.seen]


def over_negatives(book, row, term):
    """The mean over a row's negatives, in which a seen one counts as 0."""
    return sum(term(j) for j in unseen(book, row)) / len(row.negatives)


def pair(positive, negative):
    return -torch.log(sigmoid(positive - negative))


def pairwise(book, row, score):
    return over_negatives(book, row, lambda j: pair(score(row.i), score(j)))


def l2(book, row, users="user", items="item"):
    squares = [book[users][row.u].square().sum() + book[items][item].square().sum() for item in [row.i, *row.negatives]]
    return book.options.l2 * mean(squares)


def match(book, row, users="user", items="item"):
    return lambda item: book[users][row.u] @ book[items][item]


def sm(user, item, negatives, temperature, margin=None):
    positive = cosine(user, item) if margin is None else torch.cos(torch.acos(cosine(user, item)) + margin)
    top = torch.exp(positive / temperature)
    return -torch.log(top / (top + torch.exp(cosine(user, negatives) / temperature).sum()))


def encoder_sm(book, row, prefix="", temperature=None, margin=None):
    users, items = book[prefix + "user"], book[prefix + "item"]
    return sm(users[row.u], items[row.i], items[unseen(book, row)], temperature or book.options.temperature, margin)


def distance_correlation(left, right):
    def centred(points):
        distances = torch.linalg.vector_norm(points[:, None] - points[None], dim=2)
        return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()

    a, b = centred(left), centred(right)
    return ((a * b).mean() / ((a * a).mean() * (b * b).mean()).sqrt()).sqrt()


def squared_mmd(left, right):
    def kernel(a, b):
        return torch.exp(-(unit(a)[:, None] - unit(b)[None]).square().sum(2) / 2).mean()

    return kernel(left, left) + kernel(right, right) - 2 * kernel(left, right)


DISCREPANCIES = {
    "dcor": distance_correlation,
    "mmd": lambda left, right: -squared_mmd(left, right),
    "l2": lambda left, right: -(unit(left) - unit(right)).square().sum(1).mean(),
}


def over_groups(rows, term):
    """A statistic of each group, averaged by the groups' sizes. A batch under 256 rows uses all of its groups."""
    groups = [[row for row in rows if row.group == group] for group in {row.group for row in rows}]
    return sum(len(group) * term(group) for group in groups) / len(rows)


# The losses: each is the mean over `rows`.


def bpr(book, rows):
    return mean(pairwise(book, row, match(book, row)) + l2(book, row) for row in rows)


def softmax(book, rows):
    return mean(encoder_sm(book, row) for row in rows)


def invcf(book, rows):
    options = book.options
    u_r, i_r, u_p, i_p = book["user"], book["item"], book["popularity_user"], book["popularity_item"]

    def of_row(row):
        u, i, negatives = join(u_r, u_p)[row.u], join(i_r, i_p)[row.i], join(i_r, i_p)[unseen(book, row)]
        augmented = sm(join(u_r[row.u], u_p[row.other_user]), i, negatives, options.temperature)
        augmented += sm(u, join(i_r[row.i], i_p[row.other_item]), negatives, options.temperature)
        return (
            encoder_sm(book, row) + options.alpha * encoder_sm(book, row, "popularity_") + options.lambda1 * augmented
        )

    def of_group(group):
        # A short group is padded with its own rows, and the discrepancy is estimated on all of that.
        group = [group[place % len(group)] for place in range(book.group_size)]
        users, items, measure = [row.u for row in group], [row.i for row in group], DISCREPANCIES[options.discrepancy]
        return measure(u_r[users], u_p[users]) + measure(i_r[items], i_p[items])

    return mean(map(of_row, rows)) + options.lambda2 * over_groups(rows, of_group)


def tide_pull(book, item, time, *, conformity=True):
    """q + c just before `time`."""
    ablation, raw = book.options.ablation, book["quality"][item, 0]
    quality = softplus(raw.detach() if ablation == "fixq" else raw) * (ablation != "noq")
    ages = [(time - click) / 1e9 for click in book.facts.clicks[item] if click < time]
    recent = sum(math.exp(-age / book.options.tau) for age in ages) if conformity and ablation != "noc" else 0
    return quality + softplus(book["beta"][item, 0]) * recent


def tide(book, rows):
    def score(row):
        return lambda item: tanh(tide_pull(book, item, row.t)) * softplus(match(book, row)(item))

    return mean(pairwise(book, row, score(row)) + l2(book, row) for row in rows)


def ips(book, rows):
    n, cap = book.facts.n, book.options.cap
    return mean(min(max(n.values()) / n[row.i], cap) / cap * bpr(book, [row]) for row in rows)


def sam_reg(book, rows):
    pairs = [(row, j) for row in rows for j in unseen(book, row)]
    counts = torch.tensor([book.facts.n[row.i] for row, _ in pairs], dtype=torch.float64)
    leads = torch.stack([match(book, row)(row.i) - match(book, row)(j) for row, j in pairs])
    rho = torch.corrcoef(torch.stack([counts, leads]))[0, 1]
    weight = book.options.correlation_weight
    ranking = mean((1 - weight) * pairwise(book, row, match(book, row)) + l2(book, row) for row in rows)
    return ranking + weight * rho**2


def cause(book, rows):
    def of_row(row):
        table, items = "uniform_item" if row.is_uniform else "item", [row.i, *row.negatives]
        gap = mean((book["item"][item] - book["uniform_item"][item]).square().sum() for item in items)
        ranking = pairwise(book, row, match(book, row, items=table))
        return ranking + l2(book, row, items=table) + book.options.gap_weight * gap

    return mean(map(of_row, rows))


def macr_branch(book, side, nodes):
    return book[side][nodes] @ book[f"{side}_branch.weight"][0]


def macr(book, rows):
    def of_row(row):
        def bce(logit):
            return -sigmoid(logit(row.i)).log() + over_negatives(book, row, lambda j: -(1 - sigmoid(logit(j))).log())

        def y_i(item):
            return macr_branch(book, "item", item)

        y_u = macr_branch(book, "user", row.u)
        whole = bce(lambda item: match(book, row)(item) * sigmoid(y_i(item)) * sigmoid(y_u))
        return whole + book.options.alpha * bce(y_i) + book.options.beta * bce(lambda _: y_u) + l2(book, row)

    return mean(map(of_row, rows))


def sdro(book, rows):
    """It leaves the next step's state in `book.state`."""
    options, n = book.options, book.facts.n
    popular = set(sorted(n, key=lambda item: (-n[item], item))[: math.ceil(len(n) / 5)])
    by_cohort = defaultdict(list)
    for row in rows:
        share = mean(item in popular for user, item in book.facts.pairs if user == row.u)
        by_cohort[0 if share < 0.6 else 1 if share < 0.8 else 2].append(encoder_sm(book, row))
    running = book["running_losses"].detach().clone()
    for cohort, losses in by_cohort.items():
        running[cohort] = (1 - options.smoothing) * running[cohort] + options.smoothing * mean(losses).item()
    omega = torch.softmax(book["log_weights"].detach() + options.step_size * running, 0)
    book.state = {"running_losses": running, "log_weights": omega.log()}
    return sum(omega[cohort] * mean(losses) for cohort, losses in by_cohort.items())


def cd2an(book, rows):
    a, b = book["item"] @ book["content.weight"].T, book["item"] @ book["popularity.weight"].T
    p = book["popularity_item"]
    z = join(a, p) @ book["combined.weight"].T

    def of_row(row):
        user, i, negatives = book["user"][row.u], row.i, unseen(book, row)
        ranking = sum(sm(user, items[i], items[negatives], book.options.temperature) for items in (a, z))
        entanglement = 1 - cosine(b[i], p[i]) + (unit(a[i]) * unit(b[i])).square().sum()
        return ranking + book.options.disentangling * entanglement

    return mean(map(of_row, rows))


def bc(book, rows):
    def of_row(row):
        margin = 1 - sigmoid(book["popularity_user"][row.u] @ book["popularity_item"][row.i]).detach()
        loss = encoder_sm(book, row, margin=margin)
        if row.epoch < book.options.popularity_epochs:
            loss = loss + encoder_sm(book, row, "popularity_", book.options.popularity_temperature)
        return loss

    return mean(map(of_row, rows))


def dice(book, rows):
    options, n = book.options, book.facts.n
    interest, conformity = ("interest_user", "interest_item"), ("conformity_user", "conformity_item")

    def of_row(row):
        s_int, s_con, i = match(book, row, *interest), match(book, row, *conformity), row.i

        def of_negative(j):
            m = n[j] > n[i]
            halves = m * pair(s_int(i), s_int(j)) + m * pair(s_con(j), s_con(i)) + (1 - m) * pair(s_con(i), s_con(j))
            return pair(s_int(i) + s_con(i), s_int(j) + s_con(j)) + options.alpha * options.decay**row.epoch * halves

        return over_negatives(book, row, of_negative) + l2(book, row, *interest) + l2(book, row, *conformity)

    def of_group(group):
        ids = {"user": list({row.u for row in group}), "item": list({row.i for row in group})}
        return sum(
            distance_correlation(book[f"interest_{side}"][ids[side]], book[f"conformity_{side}"][ids[side]])
            for side in SIDES
        )

    return mean(map(of_row, rows)) + options.beta * over_groups(rows, of_group)


def pda_stage(book, time):
    facts, stages = book.facts, book.options.stages
    return min(math.floor(Fraction(time - facts.start, facts.end - facts.start) * stages), stages - 1)


def pda_popularity(book):
    """m [stage, item]"""
    counts = torch.zeros(book.options.stages, len(book.facts.n), dtype=torch.float64)
    for item, times in book.facts.clicks.items():
        for time in times:
            counts[pda_stage(book, time), item] += 1
    return counts / counts.max(1, keepdim=True).values


def elu_plus_one(x):
    return torch.where(x > 0, x + 1, torch.exp(x))


def pda(book, rows):
    pull = pda_popularity(book) ** book.options.gamma

    def score(row):
        return lambda item: elu_plus_one(match(book, row)(item)) * pull[pda_stage(book, row.t), item]

    return mean(pairwise(book, row, score(row)) + l2(book, row) for row in rows)


# The scores: each is [users, items] in one mode.


def dots(book, mode=None):
    return book["user"] @ book["item"].T


def cosines(book, mode=None):
    return unit(book["user"]) @ unit(book["item"]).T / book.options.temperature


def tide_scores(book, mode):
    if mode == "e":
        return dots(book)
    if mode == "int" and book.options.ablation == "noq":
        return softplus(dots(book))
    now = book.facts.end + 1
    pulls = [tide_pull(book, item, now, conformity=mode == "full") for item in range(len(book.facts.n))]
    return tanh(torch.stack(pulls)) * softplus(dots(book))


def macr_scores(book, mode):
    gates = [sigmoid(macr_branch(book, side, slice(None))) for side in SIDES]
    return (dots(book) - book.options.c) * torch.outer(*gates)


def cd2an_scores(book, mode):
    return unit(book["user"]) @ unit(book["item"] @ book["content.weight"].T).T / book.options.temperature


def dice_scores(book, mode):
    return book["interest_user"] @ book["interest_item"].T + book["conformity_user"] @ book["conformity_item"].T


def pda_scores(book, mode):
    m = pda_popularity(book)
    forecast = (m[-1] + book.options.trend * (m[-1] - m[-2])).clamp(min=0)
    return elu_plus_one(dots(book)) * (forecast**book.options.gamma if mode == "pda" else 1)


# By method: its loss, and its scores.
METHODS = {
    "bc": (bc, cosines),
    "bpr": (bpr, dots),
    "cause": (cause, dots),
    "cd2an": (cd2an, cd2an_scores),
    "dice": (dice, dice_scores),
    "invcf": (invcf, cosines),
    "ips": (ips, dots),
    "macr": (macr, macr_scores),
    "pda": (pda, pda_scores),
    "sam_reg": (sam_reg, dots),
    "sdro": (sdro, cosines),
    "softmax": (softmax, cosines),
    "tide": (tide, tide_scores),
}
# The prefixes of the tables that the backbone propagates, where that is not just `user` and `item`.
ENCODERS = {"invcf": ["", "popularity_"], "dice": ["interest_", "conformity_"]}
