"""Format the results of the training step benchmark as text, as Markdown tables and as a plot.

A `row` maps solver labels to the `SolverResult`s of one case, and is empty if the case failed.
`rows` maps case names to rows, and `rows_by_family` maps family names to those.
"""

from statistics import geometric_mean

from case import BARE_RHS, DIFFRAX, PNODE_COMPILED, PNODE_DEFAULT, TORCHDIFFEQ, is_torch_peer
from families import FAMILIES
from measure import get_cpu_name
from tables import format_table

OUTLIER_SPEEDUP = 10  # The geometric means exclude the cases with a larger speedup.
OPTIONAL_COLUMNS = {PNODE_COMPILED: "`compile=True`", DIFFRAX: "diffrax", BARE_RHS: "Bare"}


def format_details(row):
    """Return a plain-text table with one line per solver."""
    lines = [f"{'':38}{'ms':>10}{'speed':>8}{'rounds':>8}{'first ms':>10}{'error':>8}"]
    for label, result in row.items():
        warning = "" if result.is_accurate else "not accurate enough"
        line = (
            f"  {label:36}"
            f"{1e3 * result.seconds:10.2f}"
            f"{result.speedup:8.2f}"
            f"{result.round_count:8}"
            f"{1e3 * result.first_run_seconds:10.0f}"
            f"{result.error:8.0e}"
            f"  {result.compiler} {warning}"
        )
        lines.append(line.rstrip())
    return "\n".join(lines)


def format_speedup(speedup):
    """Return `speedup` with fewer decimals the larger it is."""
    if speedup >= 9.95:
        return f"{speedup:.0f}"
    return f"{speedup:.1f}" if speedup >= 1.995 else f"{speedup:.2f}"


def format_pnode_speedup(speedup):
    """Return `speedup`, in bold if it rounds below 1."""
    text = format_speedup(speedup)
    return f"**{text}**" if float(text) < 1 else text


def format_optional_speedup(row, label):
    """Return the speedup of a solver, or an empty cell if it did not run."""
    if label not in row:
        return ""
    prefix = "" if row[label].is_accurate else "under "
    return prefix + format_speedup(row[label].speedup)


def format_peer(row):
    """Return the label of the fastest PyTorch peer, and its time to two significant digits."""
    label = min(filter(is_torch_peer, row), key=lambda label: row[label].seconds)
    result = row[label]
    milliseconds = float(f"{1e3 * result.seconds:.2g}")
    prefix = "" if result.is_accurate else "over "
    suffix = "\N{DAGGER}" if result.is_extrapolated else ""
    return f"{label}: {prefix}{milliseconds:,g}{suffix}"


def format_family_table(rows, *, compares_eager_peer=False):
    """Return the Markdown table of `rows`, with a column for each optional solver that ran.

    With `compares_eager_peer`, a column gives pnode's speed relative to eager torchdiffeq.
    """
    labels = [label for label in OPTIONAL_COLUMNS if any(label in row for row in rows.values())]
    header = ["Case", "Peer: ms", "pnode", "f ran as", *map(OPTIONAL_COLUMNS.get, labels)]
    if compares_eager_peer:
        header.append("pnode against eager torchdiffeq")
    body = []
    for case_name, row in rows.items():
        if not row:
            body.append([case_name, "failed", *[""] * (len(header) - 2)])
            continue
        default = row[PNODE_DEFAULT]
        cells = [case_name, format_peer(row), format_pnode_speedup(default.speedup)]
        cells += [default.compiler, *(format_optional_speedup(row, label) for label in labels)]
        if compares_eager_peer:
            cells.append(format_pnode_speedup(row[TORCHDIFFEQ].seconds / default.seconds))
        body.append(cells)
    return format_table(header, body)


def get_default_speedups(rows):
    return [row[PNODE_DEFAULT].speedup for row in rows.values() if row]


def format_summary_cells(title, speedups):
    included = [speedup for speedup in speedups if speedup <= OUTLIER_SPEEDUP]
    return [
        title,
        f"{len(included)} of {len(speedups)}",
        format_pnode_speedup(geometric_mean(included)) if included else "",
        format_pnode_speedup(min(speedups)),
        format_pnode_speedup(max(speedups)),
    ]


def format_summary_table(rows_by_family):
    """Return the Markdown table with the mean and the range of pnode's speedups in each family."""
    speedups_by_title = {
        FAMILIES[name].title: get_default_speedups(rows) for name, rows in rows_by_family.items()
    }
    all_speedups = [speedup for speedups in speedups_by_title.values() for speedup in speedups]
    speedups_by_title["All of these"] = all_speedups
    body = [
        format_summary_cells(title, speedups)
        for title, speedups in speedups_by_title.items()
        if speedups
    ]
    header = ["Family", "Cases in the mean", "Geometric mean", "Lowest", "Highest"]
    return format_table(header, body)


def save_speedup_plot(rows_by_family, path):
    """Plot the speedups of pnode and diffrax to `path`, with one line for each family."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.42 * len(rows_by_family)), layout="constrained")
    axes = figure.subplots()
    series = ((PNODE_DEFAULT, "o", 0), (PNODE_COMPILED, "D", -0.22), (DIFFRAX, "x", 0.22))
    for label, marker, offset in series:
        points = [
            (row[label].speedup, index + offset)
            for index, rows in enumerate(rows_by_family.values())
            for row in rows.values()
            if label in row
        ]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=label, markersize=5, alpha=0.7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", ylim=(len(rows_by_family) - 0.5, -0.5))
    axes.set(xlabel=f"speed relative to the fastest PyTorch peer\n{get_cpu_name()}")
    lower, upper = axes.get_xlim()
    ticks = [x for x in (0.1, 0.25, 0.5, 1, 2, 4, 10, 30, 100, 300) if lower <= x <= upper]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows_by_family)), [FAMILIES[name].title for name in rows_by_family])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(series))
    figure.savefig(path, dpi=100)
