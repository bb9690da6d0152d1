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
from distrib.files.cache import local_file, local_folder, node_cache, uploading
from distrib.files.kinds import copy_own_files, kind_of, own_files, read_json, read_manifest, record_files
from distrib.files.output import Output, copy_output, current, drafted_folder, remove_output
from distrib.files.paths import (
    Location,
    S3Path,
    bytes_below,
    children,
    is_within,
    location_of,
    new_token,
    path_of,
    size_of,
)
from distrib.files.snapshot import CheckedFile, Snapshot, contents_of, private_copies, steadily
