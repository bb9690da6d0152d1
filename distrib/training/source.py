"""What `data=` names: a dataset, a log to prepare, or nothing, which means the synthetic log."""

import dataclasses
import re
from functools import cached_property, partial
from pathlib import Path

from distrib import files, options
from distrib.console import logger
from distrib.data.dataset import Dataset
from distrib.data.prepare_options import PrepareOptions, SplitOptions
from distrib.errors import UserError
from distrib.runs.options import TrainOptions
from distrib.training import settings


class TrainingData:
    def __init__(self, given: TrainOptions) -> None:
        self._data, self._split = given.data, given.prepare
        self._check_times = partial(settings.check_times, given)
        self.dataset = None
        if given.data is None:
            if given.experiment:
                raise UserError(f"experiment={given.experiment} needs data=, the folder that holds its data set")
            logger.info("No data= was given, so this trains on the built-in synthetic log.")
        elif (kind := files.kind_of(files.path_of(given.data))) == "dataset":
            self.dataset = Dataset(files.path_of(given.data))
            self._refuse_split_options(given)
        elif kind is not None:
            raise UserError(f"{given.data} is a popshift {kind}, not a dataset or a log")

    @property
    def label(self) -> str:
        name = files.path_of(self._data).name.partition(".")[0] if self._data else "synthetic"
        return re.sub(r"\W+", "_", name).strip("_")[:40] or "log"

    @cached_property
    def signature(self) -> str:
        """Changes when the data may have; it is cheaper than the content's fingerprint."""
        if self.dataset:
            return self.dataset.fingerprint
        # DuckDB is loaded only where there is a log to read.
        from distrib.data.build.prepare import input_signature

        return input_signature(self._data) if self._data else "synthetic"

    def is_log_inside(self, folder: Path) -> bool:
        return bool(
            self._data and not self.dataset and files.path_of(self._data).resolve().is_relative_to(folder.resolve())
        )

    def write(self, out: Path) -> Dataset:
        """Makes the dataset at `out`, whose folder is free for scratch files."""
        if self.dataset:
            files.link_tree(self.dataset.path, out)
            return Dataset(out)
        from distrib.data.build.prepare import prepare
        from distrib.data.synth import SynthOptions, synth

        log = self._data or str(out.with_name("synthetic.parquet"))
        if not self._data:
            synth(SynthOptions(out=log))
        dataset = prepare(PrepareOptions(input=log, out=str(out), **vars(self._split)), self._check_times)
        if not self._data:
            Path(log).unlink()
        return dataset

    def _refuse_split_options(self, given: TrainOptions) -> None:
        defaults = options.flatten(dataclasses.asdict(SplitOptions()))
        for key, value in options.flatten(dataclasses.asdict(given.prepare)).items():
            if value != defaults[key]:
                raise UserError(f"{key}= applies to a log, and {given.data} is already a dataset; prepare it again")
