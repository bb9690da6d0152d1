"""`popshift recommend`."""

from dataclasses import dataclass

import numpy as np

from distrib import console, files
from distrib.commands.printing import say
from distrib.errors import UserError
from distrib.options import option
from distrib.parallel.world import join
from distrib.runs.run import Run
from distrib.serving import output, spreadsheet
from distrib.serving.id_finder import read_ids
from distrib.serving.options import RankingOptions
from distrib.serving.served import Served


@dataclass(kw_only=True)
class RecommendOptions(RankingOptions):
    """Write each user's top items, with the columns user_id, item_id, rank, score and fallback.

    Examples:
      popshift recommend run=runs/first out=top.csv k=10 exclude_items=sold_out.txt
      popshift recommend run=runs/first out=now.csv history=last_hour.csv items_where="category = 'shoes'"
      torchrun --nproc_per_node=8 -m distrib recommend run=runs/first out=s3://shop/top/day=2026-01-31
    """

    run: str = option("The run's folder.")
    out: str = option(
        "A .csv or .parquet file, or a folder of Parquet parts; local or s3://. "
        "On several ranks or on S3, a .parquet name is a folder of parts too."
    )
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
    spreadsheet: bool | None = option(
        "In a CSV, ids that a spreadsheet could run as formulas get a ' before them. "
        "true does so for every id that starts with a sign; false for none.",
        None,
    )
    overwrite: bool = option("Replace `out` if it exists.", False)


def recommend(options: RecommendOptions) -> None:
    with join(options.device, kernels=options.kernels) as world:
        run = Run.finished(files.location_of(options.run))
        target = output.Target(options.out, options.overwrite, world)
        if options.spreadsheet and not target.is_csv:
            raise UserError("spreadsheet=true applies to a .csv out=")
        lists_of_ids = options.users, options.items, options.exclude_items
        world.on_first(lambda: target.check(run.options.data, options.history, *lists_of_ids))
        ids = read_ids(options.users, run.dataset, "user")
        items, exclude_items = (read_ids(path, run.dataset, "item") for path in lists_of_ids[1:])
        if ids == []:
            raise UserError(f"users={options.users} holds no id")
        served = Served(run, world)
        masked, allowed = served.masked(options.exclude), served.allowed(items, exclude_items, options.items_where)
        ranker = served.ranker(options.mode, options.popularity, allowed)
        users = served.users(ids, None if options.history is None else served.read(options.history))
        counts, total = np.zeros(4, np.int64), len(users.codes)
        with (
            target.writing(served.schema(users.ids)) as write,
            console.progress("Recommending", total, "user") as bar,
        ):
            for lists, table in served.tables(ranker, users, options.k, masked):
                escaped = 0
                if target.is_csv and options.spreadsheet is not False:
                    table, escaped = spreadsheet.escaped(table, every_sign=bool(options.spreadsheet))
                write(table)
                full = np.count_nonzero(lists.items[:, -1] >= 0) * (lists.items.shape[1] == options.k)
                counts += table.num_rows, lists.fallback.sum(), full, escaped
                bar.update(len(lists.items) * world.size)
        rows, fallbacks, full_lists, formulas = world.sum(counts)
    say(f"Wrote {rows:,} recommendations for {total:,} users to {target}")
    if fallbacks:
        say(f"{fallbacks:,} of them have no liked row that the model can use, and got the fallback.")
    if full_lists < total:
        say(f"{total - full_lists:,} of them have fewer than {options.k:,} items left to recommend.")
    if formulas:
        say(f"{formulas:,} ids got a ' so that they are not formulas; spreadsheet=false or Parquet leaves them.")
