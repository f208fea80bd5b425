"""Markdown tables, and their markers in docs/benchmarks.md."""

import re
import sys
from pathlib import Path

from measure import get_cpu_name

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def replace_docs_table(name, table):
    """Replace the text between the markers of the table `name` in docs/benchmarks.md."""
    page = DOCS_DIRECTORY / "benchmarks.md"
    pattern = re.compile(rf"(?<=<!-- table: {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    text, match_count = pattern.subn(lambda match: f"\n{table}\n\n", page.read_text())
    if match_count != 1:
        raise ValueError(f"{page} must have one marker for the table {name}, not {match_count}.")
    page.write_text(text)


def is_default_run():
    """Return whether the script runs without arguments, and so measures the figures of the docs."""
    return len(sys.argv) == 1


def publish_table(name, header, rows):
    """Print a table. In a default run, write it to the docs too."""
    table = f"{format_table(header, rows)}\n\nMeasured on {get_cpu_name()}."
    print(f"\n{table}", flush=True)
    if is_default_run():
        replace_docs_table(name, table)
