"""Locate the files of a downloaded data set, and exit with a remedy if they cannot be read."""

import sys
from contextlib import contextmanager

# Glob prefixes for a directory and two levels of its subdirectories.
SEARCH_PREFIXES = ("", "*/", "*/*/")


def find_data_file(data_directory, file_names, download_hint):
    """Return the path of the first of `file_names` found in or below `data_directory`.

    Raises:
        SystemExit: If `data_directory` is not a directory, if no name matches, or if a name matches
            several files. In the first two cases the message ends with `download_hint`.
    """
    data_directory = data_directory.expanduser()
    if not data_directory.is_dir():
        sys.exit(f"{data_directory} is not a directory. {download_hint}")
    for file_name in file_names:
        matches = sorted(
            path
            for prefix in SEARCH_PREFIXES
            for path in data_directory.glob(prefix + file_name)
            if path.is_file()
        )
        if len(matches) > 1:
            sys.exit(
                f"{data_directory} contains both {matches[0]} and {matches[1]}. "
                "Pass a --data-directory that contains only one of them."
            )
        if matches:
            return matches[0]
    sys.exit(f"{data_directory} contains no {' or '.join(file_names)}. {download_hint}")


@contextmanager
def exit_on_read_error(path, download_hint):
    """Turn an exception in the block into a `SystemExit` that names `path` and `download_hint`."""
    try:
        yield
    except Exception as error:  # Each library raises different exception types for a corrupt file.
        sys.exit(f"Cannot read {path}: {str(error).rstrip('.')}. {download_hint}")
