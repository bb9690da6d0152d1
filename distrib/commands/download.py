"""`popshift download`."""

import shlex
from dataclasses import dataclass

from distrib import files
from distrib.commands.printing import say
from distrib.data.samples.download import fetch_set
from distrib.data.samples.public_sets import PUBLIC_SETS
from distrib.options import option


@dataclass(kw_only=True)
class DownloadOptions:
    """Fetch one of the papers' data sets, and show its origin and terms. With no name, list them.

    Example:
      popshift download name=coat out=data/coat
    """

    name: str | None = option("The data set.", None, choices=[*PUBLIC_SETS])
    out: str | None = option("The folder to write it to. The default is data/NAME.", None)
    input: str | None = option("A folder with your own copy, to check in place of fetching. Yahoo!R3 needs it.", None)
    mirror: str | None = option("An address that serves each file at MIRROR/HOST/PATH.", None)
    overwrite: bool = option("Replace a download that is already there.", False)


def download(options: DownloadOptions) -> None:
    for name in [options.name] if options.name else PUBLIC_SETS:
        say(f"{name}: {PUBLIC_SETS[name].origin}\n  {PUBLIC_SETS[name].terms}")
    if options.name is None:
        return
    out = files.location_of(options.out or f"data/{options.name}")
    fetch_set(options.name, out, options.input, options.mirror, options.overwrite)
    say(f"Wrote {out}. Next: popshift train data={shlex.quote(str(out))}")
