"""Tabular data sets for density estimation.

Each loader takes the data directory, and returns the training, validation and test rows.

POWER and MINIBOONE (UCI repository) and BSDS300 (Martin et al., 2001) are read from the archive of
Papamakarios, Pavlakou and Murray (2017). They get those authors' preprocessing, so that the
likelihoods are comparable with published ones.
"""

import h5py
import numpy as np
from dataset_files import exit_on_read_error, find_data_file

DOWNLOAD_HINT = (
    "Unpack data.tar.gz, from https://zenodo.org/record/1161203, "
    "and pass the result as --data-directory."
)
MIN_ROW_COUNT = 20

POWER_COLUMNS = [0, 2, 4, 5, 6, 7]
# Indices into POWER_COLUMNS, and the resolution of their readings. Drawing the noise in this order
# reproduces the published data.
POWER_RESOLUTIONS = [
    ([1], 0.01),  # Voltage.
    ([0], 0.001),  # Active power.
    ([2, 3, 4], 1),  # The three sub-meters.
]


def split_and_standardize(rows):
    """Split off the last tenth for testing, and a tenth of the remainder for validation.

    The mean and the standard deviation are computed without the test rows.
    """
    development, test = np.split(rows, [len(rows) - len(rows) // 10])
    train, validation = np.split(development, [len(development) - len(development) // 10])
    mean = development.mean(0)
    standard_deviation = development.std(0)
    return [(subset - mean) / standard_deviation for subset in (train, validation, test)]


def validate_table(rows, column_count):
    """Return `rows`, or raise `ValueError` if its shape is wrong or a value is not finite."""
    if rows.ndim != 2 or rows.shape[1] != column_count or len(rows) < MIN_ROW_COUNT:
        raise ValueError(
            f"expected at least {MIN_ROW_COUNT} rows of {column_count} columns, "
            f"not shape {rows.shape}"
        )
    if not np.isfinite(rows).all():
        raise ValueError("the table contains NaN or infinite values")
    return rows


def read_npy_table(data_directory, dataset_name, column_count):
    path = find_data_file(data_directory, [f"{dataset_name}/data.npy", "data.npy"], DOWNLOAD_HINT)
    with exit_on_read_error(path, DOWNLOAD_HINT):
        return validate_table(np.load(path), column_count)


def load_power(data_directory):
    """Load POWER, the electricity consumption of a household."""
    rng = np.random.RandomState(42)
    table = read_npy_table(data_directory, "power", column_count=8)
    rows = rng.permutation(table)[:, POWER_COLUMNS]
    # The readings are rounded. Without dequantization noise the density collapses onto them.
    for columns, resolution in POWER_RESOLUTIONS:
        rows[:, columns] += resolution * rng.rand(len(rows), len(columns))
    return split_and_standardize(rows)


def load_miniboone(data_directory):
    """Load MINIBOONE, the events of a neutrino detector."""
    return split_and_standardize(read_npy_table(data_directory, "miniboone", column_count=43))


def load_bsds300(data_directory):
    """Load BSDS300, patches of natural images. The archive stores them already split."""
    path = find_data_file(data_directory, ["BSDS300.hdf5"], DOWNLOAD_HINT)
    with exit_on_read_error(path, DOWNLOAD_HINT), h5py.File(path) as file:
        return [
            validate_table(file[subset][:], column_count=63)
            for subset in ("train", "validation", "test")
        ]


def load_cancer(data_directory):
    """Load Wolberg, Street and Mangasarian's 30 features of cell nuclei in 569 breast biopsies.

    The table ships with scikit-learn, so `data_directory` is unused.
    """
    from sklearn.datasets import load_breast_cancer  # Slow to import, and only needed here.

    return split_and_standardize(np.random.default_rng(0).permutation(load_breast_cancer().data))


def generate_ring(data_directory):
    """Sample a mixture of eight Gaussians on the unit circle. `data_directory` is unused."""
    rng = np.random.default_rng(0)
    angles = np.pi / 4 * rng.integers(8, size=50_000)
    centers = np.stack([np.cos(angles), np.sin(angles)], 1)
    return split_and_standardize(rng.normal(centers, 0.125))


LOADERS = {
    "ring": generate_ring,
    "cancer": load_cancer,
    "power": load_power,
    "miniboone": load_miniboone,
    "bsds300": load_bsds300,
}
