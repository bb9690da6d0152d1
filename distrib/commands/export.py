"""`popshift export`."""

from dataclasses import dataclass

from distrib import files
from distrib.commands.printing import say
from distrib.options import option
from distrib.parallel.world import join
from distrib.runs.run import Run
from distrib.serving.export import export_vectors
from distrib.serving.onnx_export import export_graph
from distrib.serving.options import RankingOptions
from distrib.serving.served import Served


@dataclass(kw_only=True)
class ExportOptions(RankingOptions):
    """Write the user and item vectors as Parquet, with the log's own ids, and the rule that scores them.

    Or write one ONNX graph from a history to its top items, which onnxruntime serves alone.

    Examples:
      popshift export run=runs/first out=vectors
      popshift export run=runs/first out=graph format=onnx
    """

    run: str = option("The run's folder.")
    out: str = option("The folder to write to.")
    format: str = option("What to write.", "parquet", choices=("parquet", "onnx"))
    mode: str | None = option("The way to rank to export, for a method with several.", None)
    overwrite: bool = option("Replace an export that is already there.", False)


def export(options: ExportOptions) -> None:
    out = files.location_of(options.out)
    with join("cpu" if options.format == "onnx" else options.device, kernels=options.kernels) as world:
        served = Served(Run.finished(files.location_of(options.run)), world)
        if options.format == "onnx":
            manifest = export_graph(served, options.mode, options.popularity, out, options.overwrite)
            say(f"Wrote model.onnx for {manifest['items']:,} items, and their ids in items.parquet, to {out}")
            return
        manifest = export_vectors(served, options.mode, options.popularity, out, options.overwrite)
    say(
        f"Wrote {manifest['users']:,} user and {manifest['items']:,} item vectors of length {manifest['dim']} to {out}"
        f"\nscore = {manifest['score']}"
    )
    if "pairs" in manifest:
        say(f"pairs.parquet has the {manifest['pairs']:,} values that are not 0; docs/export.md shows how to add them.")
