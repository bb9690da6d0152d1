"""Local paths and `s3://` addresses, behind pyarrow's file systems."""

import os

from pyarrow import fs

from distrib import files
from distrib.errors import UserError

S3_PREFIX = "s3://"


def is_remote(location: str) -> bool:
    return location.startswith(S3_PREFIX)


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `location`, and the path inside it. Keys are taken as typed, not URL-decoded."""
    if is_remote(location):
        filesystem = fs.S3FileSystem(
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        )
        return filesystem, location.removeprefix(S3_PREFIX).rstrip("/")
    if "://" in location:
        raise UserError(f"cannot open {location}: give a local path or an s3:// address")
    return fs.LocalFileSystem(), str(files.path_of(location))
