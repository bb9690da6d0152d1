"""`popshift synth`."""

from distrib.commands.printing import say
from distrib.data import synth as synthetic
from distrib.data.synth import SynthOptions


def synth(options: SynthOptions) -> None:
    num_users, num_items, num_rows = synthetic.sizes(options)
    rows = "views, and the purchases that follow them" if options.events else "rows"
    say(f"Wrote {synthetic.synth(options)}: {num_users:,} users, {num_items:,} items, {num_rows:,} {rows}")
