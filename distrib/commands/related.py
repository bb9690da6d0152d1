"""`popshift related`."""

from dataclasses import dataclass

from distrib.commands.printing import say
from distrib.commands.serving import serving
from distrib.options import option
from distrib.serving.id_finder import read_ids
from distrib.serving.options import ListOptions
from distrib.serving.pairs import NO_PAIRS, pairs_table
from distrib.serving.related import RelatedChoice, related_tables


@dataclass(kw_only=True)
class RelatedOptions(RelatedChoice, ListOptions):
    """Write each item's related items, with the columns item_id, related_id, rank and score.

    Examples:
      popshift related run=runs/first out=similar.parquet kind=similar
      popshift related run=runs/first out=together.csv kind=together k=6 items_where="in_stock"
    """

    items: str | None = option("A file of the items to make pages for, one id a line. By default, all.", None)
    exclude_items: str | None = option("A file of items never to offer, one id a line.", None)


def related(options: RelatedOptions) -> None:
    inputs = options.items, options.exclude_items
    with serving(options, *inputs) as (served, out):
        tables = related_tables(served, options, *(read_ids(path, served.dataset, "item") for path in inputs))
        with out.writing(pairs_table(NO_PAIRS, served.item_ids, "related_id", served.item_ids).schema) as write:
            for table in tables:
                write(table)
        say(f"Wrote {out.rows:,} related items to {out}")
