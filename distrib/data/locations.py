"""Logs and lists by the text that names them, behind pyarrow's file systems."""

from pyarrow import fs

from distrib import files
from distrib.files.paths import S3_PREFIX

__all__ = ["S3_PREFIX", "is_remote", "locate"]


def is_remote(location: str) -> bool:
    return isinstance(files.location_of(location), files.S3Path)


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `location`, and the path inside it."""
    return files.filesystem_of(files.location_of(location))
