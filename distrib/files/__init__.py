"""Outputs that are whole or absent, on a disk or on S3, and that never replace what is not ours."""

from distrib.files.atomic import check_parts, copy_files, create_part, flush, remove, write_bytes, write_json
from distrib.files.cache import local_file, local_folder, uploading
from distrib.files.kinds import file_kind, kind_of, own_files, read_json, read_manifest, record_files
from distrib.files.output import Output, copy_output, current, remove_output, staged_folder
from distrib.files.paths import Location, S3Path, filesystem_of, is_within, location_of, path_of

__all__ = [
    "Location",
    "Output",
    "S3Path",
    "check_parts",
    "copy_files",
    "copy_output",
    "create_part",
    "current",
    "file_kind",
    "filesystem_of",
    "flush",
    "is_within",
    "kind_of",
    "local_file",
    "local_folder",
    "location_of",
    "own_files",
    "path_of",
    "read_json",
    "read_manifest",
    "record_files",
    "remove",
    "remove_output",
    "staged_folder",
    "uploading",
    "write_bytes",
    "write_json",
]

link_tree = copy_files
