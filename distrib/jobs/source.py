"""What `data=` names: a dataset, a log to prepare, or nothing, which means the synthetic log."""

import dataclasses
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from distrib import files, options
from distrib.console import logger
from distrib.data.dataset import Dataset
from distrib.data.prepare_options import PrepareOptions, SplitOptions
from distrib.errors import UserError
from distrib.jobs import settings
from distrib.runs.options import TrainOptions


class TrainingData:
    def __init__(self, given: TrainOptions, **preparing: Any) -> None:
        """`preparing` goes to `prepare`."""
        self._data, self._split, self._preparing = given.data, given.prepare, preparing
        self._check_times = partial(settings.check_times, given)
        self.dataset = None
        if given.data is None:
            if given.experiment:
                raise UserError(f"experiment={given.experiment} needs data=, the folder that holds its data set")
            logger.info("No data= was given, so this trains on the built-in synthetic log.")
        elif (kind := files.kind_of(location := files.current(files.location_of(given.data)))) == "dataset":
            self.dataset = Dataset(location)
            self._refuse_split_options(given)
        elif kind not in (None, "download", "set of splits"):
            raise UserError(f"{given.data} is a popshift {kind}, not a dataset or a log")

    @property
    def label(self) -> str:
        name = files.location_of(self._data).name.partition(".")[0] if self._data else "synthetic"
        return re.sub(r"\W+", "_", name).strip("_")[:40] or "log"

    @cached_property
    def signature(self) -> str:
        """Changes when the data may have; it is cheaper than the content's fingerprint."""
        if self.dataset:
            return self.dataset.fingerprint
        # DuckDB is loaded only where there is a log to read.
        from distrib.data.logs.sources import input_signature

        catalog = self._split.catalog
        if self._data:
            return input_signature(self._data, catalog)
        return "synthetic" + (input_signature(catalog) if catalog else "")

    @property
    def inputs(self) -> list[str]:
        """The log's and the catalogue's files. A dataset is left out, as the output's copy would be the same."""
        if self.dataset:
            return []
        from distrib.data.logs.sources import find_sources

        return [str(file) for each in (self._data, self._split.catalog) if each for file in find_sources(each)]

    def difference(self, signature: str | None, fingerprint: str, output: files.Output) -> str | None:
        """From the data that an earlier job recorded. The output must be held."""
        if self.signature == signature or self._fingerprint(output) == fingerprint:
            return None
        return f"other data: {self._data or 'the synthetic log'} has changed or is not the same log or dataset"

    def write(self, out: Path) -> Dataset:
        """Makes the dataset at `out`, whose folder is free for scratch files."""
        if self.dataset:
            files.copy_own_files(self.dataset.path, out)
            return Dataset(out)
        from distrib.data.preparation.prepare import prepare
        from distrib.data.synth import SynthOptions, synth

        log = self._data or str(out.with_name("synthetic.parquet"))
        if not self._data:
            synth(SynthOptions(out=log))
        given = PrepareOptions(input=log, out=str(out), **vars(self._split))
        dataset = prepare(given, self._check_times, **self._preparing)
        if not self._data:
            Path(log).unlink()
        return dataset

    def _fingerprint(self, output: files.Output) -> str:
        if self.dataset:
            return self.dataset.fingerprint
        logger.info("The log's files have changed; checking whether its rows have.")
        with output.workspace() as workspace:
            return self.write(workspace / "dataset").fingerprint

    def _refuse_split_options(self, given: TrainOptions) -> None:
        defaults = options.flatten(dataclasses.asdict(SplitOptions()))
        for key, value in options.flatten(dataclasses.asdict(given.prepare)).items():
            if value != defaults.get(key):
                raise UserError(f"{key}= applies to a log, and {given.data} is already a dataset; prepare it again")
