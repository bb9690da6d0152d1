"""`popshift recommend`."""

from dataclasses import dataclass

import numpy as np

from distrib import console
from distrib.commands.printing import say
from distrib.commands.serving import serving
from distrib.errors import UserError
from distrib.options import option
from distrib.ranking.rules import Rules
from distrib.serving.id_finder import read_ids
from distrib.serving.options import ListOptions, RankingOptions


@dataclass(kw_only=True)
class RecommendOptions(RankingOptions, Rules, ListOptions):
    """Write each user's top items, with the columns user_id, item_id, rank, score and fallback.

    Examples:
      popshift recommend run=runs/first out=top.csv k=10 exclude_items=sold_out.txt
      popshift recommend run=runs/first out=now.csv history=last_hour.csv items_where="category = 'shoes'"
      popshift recommend run=runs/first out=shop.csv only=new "boost=ln(price)" at_most={category:2} explain=true
      torchrun --nproc_per_node=8 -m distrib recommend run=runs/first out=s3://shop/top/day=2026-01-31
    """

    k: int = option("Items for each user.", 20, minimum=1)
    mode: str | None = option("How to rank, for a method with several ways, such as TIDE's full, int and e.", None)
    history: str | None = option(
        "A log of rows that the run has not seen, of new or known users, whose lists follow them. Nothing is trained.",
        None,
    )
    users: str | None = option(
        "A file of the users to serve, one id a line. By default those of `history`, or else all of the log's.", None
    )
    items: str | None = option("A file of the only items to recommend, one id a line.", None)
    exclude_items: str | None = option("A file of items never to recommend, one id a line.", None)
    items_where: str | None = option("An SQL condition on the catalogue that an item must meet.", None)
    exclude: list[str] | None = option(
        "The splits whose items a user is not offered again. By default all, or none with repeats=true.", None
    )
    explain: bool = option(
        "Add the columns reason, the signal that added most, and because_of, the user's own item that did.", False
    )


def recommend(options: RecommendOptions) -> None:
    inputs = options.history, options.candidates, options.users, options.items, options.exclude_items
    with serving(options, *inputs) as (served, out):
        ids = read_ids(options.users, served.dataset, "user")
        items, exclude_items = (read_ids(path, served.dataset, "item") for path in inputs[-2:])
        if ids == []:
            raise UserError(f"users={options.users} holds no id")
        masked, allowed = (
            served.masked(options.exclude, options),
            served.allowed(items, exclude_items, options.items_where),
        )
        ranker = served.ranker(
            options.mode, options.popularity, allowed, options.boost, options.need_reranking or options.explain
        )
        users = served.users(ids, None if options.history is None else served.read(options.history), options.candidates)
        counts, total = np.zeros(2, np.int64), len(users.codes)
        with (
            out.writing(served.schema(users.ids, options.explain)) as write,
            console.progress("Recommending", total, "user") as bar,
        ):
            for lists, table in served.tables(ranker, options, users, options.k, masked, options.explain):
                write(table)
                full = np.count_nonzero(lists.items[:, -1] >= 0) * (lists.items.shape[1] == options.k)
                counts += lists.fallback.sum(), full
                bar.update(len(lists.items) * served.world.size)
        fallbacks, full_lists = served.world.sum(counts)
        say(f"Wrote {out.rows:,} recommendations for {total:,} users to {out}")
        if fallbacks:
            say(f"{fallbacks:,} of them have no liked row that the model can use, and got the fallback.")
        if full_lists < total:
            say(f"{total - full_lists:,} of them have fewer than {options.k:,} items left to recommend.")
