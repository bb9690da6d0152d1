"""`popshift recommend`."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from distrib import console, files
from distrib.commands.printing import say
from distrib.data.ids import read_ids
from distrib.errors import UserError
from distrib.options import option
from distrib.parallel.world import join
from distrib.runs.run import Run
from distrib.serving import output, spreadsheet
from distrib.serving.options import RankingOptions
from distrib.serving.served import Served


@dataclass(kw_only=True)
class RecommendOptions(RankingOptions):
    """Write each user's top items, with the columns user_id, item_id, rank, score and fallback.

    Examples:
      popshift recommend run=runs/first out=top.csv k=10 exclude_items=sold_out.txt
      torchrun --nproc_per_node=8 -m distrib recommend run=runs/first out=s3://shop/top/day=2026-01-31
    """

    run: str = option("The run's folder.")
    out: str = option(
        "A .csv or .parquet file, or a folder of Parquet parts; local or s3://. "
        "On several ranks or on S3, a .parquet name is a folder of parts too."
    )
    k: int = option("Items for each user.", 20, minimum=1)
    mode: str | None = option("How to rank, for a method with several ways, such as TIDE's full, int and e.", None)
    users: str | None = option("A file of the users to serve, one id a line. By default, all of the log's.", None)
    items: str | None = option("A file of the only items to recommend, one id a line.", None)
    exclude_items: str | None = option("A file of items never to recommend, one id a line.", None)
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
    with join(options.device) as world:
        run = Run.finished(files.location_of(options.run))
        target = output.Target(options.out, options.overwrite, world)
        if options.spreadsheet and not target.is_csv:
            raise UserError("spreadsheet=true applies to a .csv out=")
        world.on_first(lambda: target.check(run.options.data, options.users, options.items, options.exclude_items))
        users, items, exclude_items = (
            None if path is None else read_ids(files.path_of(path))
            for path in (options.users, options.items, options.exclude_items)
        )
        if users == []:
            raise UserError(f"users={options.users} holds no id")
        served = Served(run, world)
        masked = served.masked(options.exclude)
        ranker = served.ranker(options.mode, options.popularity, served.allowed(items, exclude_items))
        ids, codes = served.find_users(users)
        counts = np.zeros(3, np.int64)
        with (
            target.writing(served.schema(ids)) as write,
            console.progress("Recommending", len(codes), "user") as bar,
        ):
            for num_users, table in served.tables(ranker, ids, codes, options.k, masked):
                escaped = 0
                if target.is_csv and options.spreadsheet is not False:
                    table, escaped = spreadsheet.escaped(table, every_sign=bool(options.spreadsheet))
                write(table)
                counts += table.num_rows, pc.sum(pc.equal(table["rank"], options.k), min_count=0).as_py(), escaped
                bar.update(num_users)
        rows, full_lists, formulas = world.sum(counts)
    say(f"Wrote {rows:,} recommendations for {len(codes):,} users to {target}")
    if fallbacks := np.count_nonzero((codes < 0) | (codes >= ranker.history.num_users)):
        say(f"{fallbacks:,} of them have no liked row that the model trained on, and got the fallback.")
    if full_lists < len(codes):
        say(f"{len(codes) - full_lists:,} of them have fewer than {options.k:,} items left to recommend.")
    if formulas:
        say(f"{formulas:,} ids got a ' so that they are not formulas; spreadsheet=false or Parquet leaves them.")
