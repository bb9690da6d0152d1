"""Options shared by the commands that rank with a run."""

from dataclasses import dataclass

from distrib.options import option


@dataclass(kw_only=True)
class RankingOptions:
    popularity: float = option(
        "The dial: above 0 favours recently popular items, below 0 niche ones.", 0.0, minimum=-4, maximum=4
    )
    device: str = option("Where to score.", "auto", choices=("auto", "cpu", "cuda"))
    kernels: str = option("With tensor, any device runs the code that a GPU runs.", "auto", choices=("auto", "tensor"))
