"""The commands as Python functions. Each imports its own, so that preparing a log never loads torch."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, Unpack

import numpy as np

from distrib.commands.importing import without_collecting
from distrib.commands.printing import printing_events
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.files import S3Path
from distrib.options import build, flatten
from distrib.shortage import naming_shortages

if TYPE_CHECKING:
    from distrib.serving.recommender import Recommender, RuleKeywords


class ArrowStream(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class SparseMatrix(Protocol):
    """SciPy's, with a row for each user and a column for each item."""

    def tocoo(self) -> Any: ...


Location = str | os.PathLike[str] | S3Path
Log = Location | ArrowStream | SparseMatrix | Mapping[str, Any]
IdSource = Location | Iterable[str | int]
Device = Literal["auto", "cpu", "cuda"]


class ColumnNames(TypedDict, total=False):
    user: str
    item: str
    time: str
    rating: str
    weight: str
    event: str


class ReadingKeywords(TypedDict, total=False):
    """The options of `popshift prepare` that `train` takes too."""

    split: Literal["temporal", "random", "none", "given", "last", "windows", "longtail", "weekend"]
    ratios: Sequence[float]
    cuts: Sequence[str]
    columns: ColumnNames
    min_count: int
    min_rating: float
    weights: Mapping[str, float]
    hits: Sequence[str]
    seen: Sequence[str]
    catalog: Log
    catalog_id: str
    catalog_listed: str
    catalog_kinds: Mapping[str, str]
    catalog_select: str
    catalog_encoding: str
    select: str
    where: str
    since: str
    until: str
    repeats: bool
    timezone: str
    time_format: str
    format: Literal["delimited", "lists"]
    quote: str
    missing: Sequence[str]
    encoding: str


class PrepareKeywords(ReadingKeywords, total=False):
    seed: int


@printing_events()
@naming_shortages()
def prepare(log: Log, out: Location, *, overwrite: bool = False, **options: Unpack[PrepareKeywords]) -> Dataset:
    """Turns a log, in files or in memory, into a dataset at `out`."""
    from distrib.commands import prepare as command
    from distrib.data.prepare_options import SplitOptions
    from distrib.data.tables import prepare_table

    with _reading(log, options) as given:
        if isinstance(log, str | os.PathLike | S3Path):
            given |= _given(input=log, out=out, overwrite=overwrite)
            return command.prepare(build(command.PrepareOptions, given))
        return prepare_table(log, out, build(SplitOptions, given), overwrite)


@printing_events()
@naming_shortages()
def train(
    data: Dataset | Log,
    out: Location,
    *,
    method: str | None = None,
    backbone: str | None = None,
    experiment: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: Device | None = None,
    overwrite: bool = False,
    options: Mapping[str, Any] | None = None,
    **reading: Unpack[ReadingKeywords],
) -> "Recommender":
    """Trains a run at `out`, or resumes it. `options` takes any option of `popshift train`: {"method.dim": 32}."""
    with without_collecting():
        from distrib.commands import train as command

    given = _given(**{"train.epochs": epochs}, out=out, overwrite=overwrite or None)
    given |= _given(method=method, backbone=backbone, experiment=experiment, seed=seed, device=device)
    source = data.path if isinstance(data, Dataset) else data
    with _reading(source, {**(options or {}), **reading}) as others, _located(source) as location:
        return load(command.train(command.parse(others | given | {"data": location})).path)


@naming_shortages()
def load(run: Location, *, device: Device = "cpu") -> "Recommender":
    """Opens a finished run for serving in this process."""
    with without_collecting():
        from distrib.serving.recommender import Recommender

    return Recommender(run, device)


@printing_events()
@naming_shortages()
def update(
    run: "Recommender | Location",
    log: Log | None = None,
    out: Location | None = None,
    *,
    accept: bool = False,
    epochs: int | None = None,
    replay: float | None = None,
    catalog: Log | None = None,
    forget_users: IdSource | None = None,
    weights: Mapping[str, float] | None = None,
    min_lift: float | None = None,
    device: Device = "auto",
    overwrite: bool = False,
) -> "Recommender":
    """Scores a run on more log and continues it, as a new run at `out`.

    Where the command exits with status 3, it raises `NightHeld` or, with `min_lift`, `LiftTooLow`.
    """
    with without_collecting():
        from distrib.commands import update as command

    given = _given(run=_folder(run), out=out, epochs=epochs, replay=replay, device=device, overwrite=overwrite)
    given |= _given(accept=accept, weights=weights, min_lift=min_lift)
    with _all_located(input=log, catalog=catalog, forget_users=_as_table(forget_users, "user_id")) as files:
        return load(command.update(build(command.UpdateOptions, given | files)).path)


@printing_events()
@naming_shortages()
def backtest(
    log: Log,
    out: Location,
    *,
    methods: Sequence[str] | None = None,
    seeds: int | None = None,
    periods: int | None = None,
    every: str | None = None,
    start: str | None = None,
    recommendations: Mapping[str, Location] | None = None,
    against: str | None = None,
    value: str | None = None,
    device: Device | None = None,
    overwrite: bool = False,
    options: Mapping[str, Any] | None = None,
    **reading: Unpack[PrepareKeywords],
) -> dict[str, Any]:
    """Scores methods on the log's last periods, into the folder `out`, and returns its metrics.json.

    `options` takes any option of `popshift backtest`: {"method.dim": 32}.
    """
    with without_collecting():
        from distrib.commands import backtest as command

    given = _given(out=out, device=device, overwrite=overwrite or None)
    given |= _given(methods=methods, seeds=seeds, periods=periods, every=every, start=start)
    given |= _given(recommendations=recommendations, against=against, value=value)
    with _reading(log, {**(options or {}), **reading}) as others, _located(log) as location:
        return command.backtest(command.parse(others | given | {"data": location}))


@printing_events()
@naming_shortages()
def evaluate(
    run: "Recommender | Location",
    log: Log | None = None,
    *,
    k: int | Sequence[int] = 20,
    popularity: float = 0.0,
    candidates: Log | None = None,
    device: Device = "auto",
    **rules: Unpack["RuleKeywords"],
) -> dict[str, Any]:
    """A run's metrics over all users, on its held-out rows or on the later rows in `log`, as in metrics.json."""
    with without_collecting():
        from distrib.commands import evaluate as command

    given = _given(run=_folder(run), k=k, popularity=popularity, device=device, **rules)
    with _all_located(data=log, candidates=candidates) as files:
        return command.evaluate(build(command.EvaluateOptions, given | files))


@printing_events()
@naming_shortages()
def related(
    run: "Recommender | Location",
    out: Location,
    *,
    kind: str,
    items: IdSource | None = None,
    exclude_items: IdSource | None = None,
    **options: Any,
) -> None:
    """Writes each item's related items to `out`. It takes the options of `popshift related`."""
    from distrib.commands import related as command

    with _all_located(items=_as_table(items, "item_id"), exclude_items=_as_table(exclude_items, "item_id")) as files:
        command.related(build(command.RelatedOptions, _given(run=_folder(run), out=out, kind=kind, **options) | files))


@printing_events()
@naming_shortages()
def audience(run: "Recommender | Location", out: Location, *, items: IdSource, **options: Any) -> None:
    """Writes the users who are most likely to want each item to `out`. It takes the options of `popshift audience`."""
    from distrib.commands import audience as command

    with _all_located(items=_as_table(items, "item_id")) as files:
        command.audience(build(command.AudienceOptions, _given(run=_folder(run), out=out, **options) | files))


@printing_events()
@naming_shortages()
def export(
    run: "Recommender | Location",
    out: Location,
    *,
    format: Literal["parquet", "onnx"] = "parquet",
    mode: str | None = None,
    popularity: float = 0.0,
    device: Device = "auto",
    overwrite: bool = False,
) -> None:
    """Writes the vectors and their scoring rule, or an ONNX graph, to the folder `out`."""
    with without_collecting():
        from distrib.commands import export as command

    given = _given(run=_folder(run), out=out, mode=mode, popularity=popularity, device=device, overwrite=overwrite)
    command.export(build(command.ExportOptions, given | {"format": format}))


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _folder(run: "Recommender | Location") -> Location:
    return run if isinstance(run, str | os.PathLike | S3Path) else run.path


@contextmanager
def _reading(log: Any, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The options by dotted key, with a catalogue in memory as a file, and a matrix's values as weights."""
    catalog, given = options.get("catalog"), flatten({key: options[key] for key in options if key != "catalog"})
    if hasattr(log, "tocoo") and "columns.rating" not in given and not np.isin(log.tocoo().data, (0, 1)).all():
        given.setdefault("columns.weight", "value")
    with nullcontext() if catalog is None else _located(catalog) as location:
        yield given | _given(catalog=location)


def _as_table(ids: Any, column: str) -> Any:
    """A plain list of ids becomes a table's column."""
    is_list = isinstance(ids, Iterable) and not isinstance(ids, str | Mapping) and not hasattr(ids, "columns")
    return {column: list(ids)} if is_list else ids


@contextmanager
def _all_located(**tables: Log | None) -> Iterator[dict[str, Location]]:
    with ExitStack() as held:
        yield {key: held.enter_context(_located(table)) for key, table in _given(**tables).items()}


@contextmanager
def _located(log: Log) -> Iterator[Location]:
    from distrib.data.logs.readers import TABLE
    from distrib.data.tables import located

    with located(log) as location:
        try:
            yield location
        except UserError as error:
            # The caller has never seen a table's temporary file.
            if location is not log:
                error.args = (str(error).replace(str(location), TABLE), *error.args[1:])
            raise
