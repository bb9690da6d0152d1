"""Outputs that are whole or absent, on a disk or on S3, and that never replace what is not ours."""

from distrib.files.atomic import (
    check_parts,
    confirm_lease,
    copy_files,
    create_part,
    flush,
    is_temporary,
    remove,
    side_by_side,
    temporary_in,
    write_bytes,
    write_json,
)
from distrib.files.cache import local_file, local_folder, uploading
from distrib.files.kinds import file_kind, kind_of, own_files, read_json, read_manifest, record_files
from distrib.files.output import Output, copy_output, current, remove_output, staged_folder
from distrib.files.paths import (
    Location,
    S3Path,
    children,
    filesystem_of,
    is_within,
    location_of,
    new_token,
    path_of,
    size_of,
)

__all__ = [
    "Location",
    "Output",
    "S3Path",
    "check_parts",
    "children",
    "confirm_lease",
    "copy_files",
    "copy_output",
    "create_part",
    "current",
    "file_kind",
    "filesystem_of",
    "flush",
    "is_temporary",
    "is_within",
    "kind_of",
    "local_file",
    "local_folder",
    "location_of",
    "new_token",
    "own_files",
    "path_of",
    "read_json",
    "read_manifest",
    "record_files",
    "remove",
    "remove_output",
    "side_by_side",
    "size_of",
    "staged_folder",
    "temporary_in",
    "uploading",
    "write_bytes",
    "write_json",
]

link_tree = copy_files
