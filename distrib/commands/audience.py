"""`popshift audience`."""

from dataclasses import dataclass

from distrib.commands.printing import say
from distrib.commands.serving import serving
from distrib.options import option
from distrib.serving.audience import audience_table
from distrib.serving.id_finder import read_ids
from distrib.serving.options import ListOptions


@dataclass(kw_only=True)
class AudienceOptions(ListOptions):
    """Write the users who are most likely to want each item, with the columns item_id, user_id, rank and score.

    Example:
      popshift audience run=runs/first out=audience.csv items=campaign.txt k=500
    """

    items: str = option("A file of the items, one id a line.")
    k: int = option("Users for each item. Those who have it are left out.", 100, minimum=1)


def audience(options: AudienceOptions) -> None:
    with serving(options, options.items) as (served, out):
        table = audience_table(served, read_ids(options.items, served.dataset, "item") or [], options.k)
        with out.writing(table.schema) as write:
            write(table if served.world.is_first else table[:0])
        say(f"Wrote {out.rows:,} users for {len(table['item_id'].unique()):,} items to {out}")
