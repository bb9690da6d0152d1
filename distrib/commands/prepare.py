"""`popshift prepare`."""

from distrib.data.dataset import Dataset
from distrib.data.preparation import prepare as preparing
from distrib.data.prepare_options import PrepareOptions


def prepare(options: PrepareOptions) -> Dataset:
    return preparing.prepare(options)
