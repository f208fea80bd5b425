"""Writers of small synthetic data sets in the file formats of the real downloads."""

import gzip
import pickle
import struct

import h5py
import numpy as np

IDX_IMAGES_MAGIC = 0x803
IDX_LABELS_MAGIC = 0x801


def generate_images(image_count, shape, seed):
    """Return noisy uint8 images and their labels. Class 0 is dark and class 9 is bright."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=image_count, dtype=np.uint8) * 9
    noise = rng.integers(100, size=(image_count, *shape), dtype=np.uint8)
    return noise + 15 * labels[:, None, None, None], labels


def write_fashion_mnist(output_directory, *, compressed=True, image_count=64):
    """Write the four idx files, and return the training and test sets as (images, labels)."""
    output_directory.mkdir(parents=True)
    subsets = [generate_images(image_count, (1, 28, 28), seed) for seed in range(2)]
    images_header = struct.pack(">4I", IDX_IMAGES_MAGIC, image_count, 28, 28)
    labels_header = struct.pack(">2I", IDX_LABELS_MAGIC, image_count)
    for name, (images, labels) in zip(("train", "t10k"), subsets, strict=True):
        files = {
            f"{name}-images-idx3-ubyte": images_header + images.tobytes(),
            f"{name}-labels-idx1-ubyte": labels_header + labels.tobytes(),
        }
        for file_name, content in files.items():
            if compressed:
                (output_directory / f"{file_name}.gz").write_bytes(gzip.compress(content))
            else:
                (output_directory / file_name).write_bytes(content)
    return subsets


class Python2Pickler(pickle._Pickler):
    """Pickles text and bytes as Python 2's `str`, as in the real CIFAR-10 files.

    Python 3 loads such a file correctly only with `encoding="bytes"`.
    """

    def save_string(self, value):
        content = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(content)) + content)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def write_cifar10(output_directory, *, binary, images_per_batch=4):
    """Write the six batch files, and return the training and test sets as (images, labels)."""
    output_directory.mkdir(parents=True)
    file_names = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    batches = [generate_images(images_per_batch, (3, 32, 32), seed) for seed in range(6)]
    for file_name, (images, labels) in zip(file_names, batches, strict=True):
        rows = images.reshape(images_per_batch, -1)
        if binary:
            np.column_stack([labels, rows]).tofile(output_directory / f"{file_name}.bin")
        else:
            with (output_directory / file_name).open("wb") as file:
                Python2Pickler(file, protocol=2).dump({"data": rows, "labels": labels.tolist()})
    *train_batches, test_set = batches
    train_set = [np.concatenate(arrays) for arrays in zip(*train_batches, strict=True)]
    return train_set, test_set


def write_tables(output_directory, row_count=100):
    """Write POWER, MINIBOONE and BSDS300, and return their arrays by table or subset name.

    The POWER columns that the loader keeps alternately increase and decrease with the row index.
    The two that it drops are constant.
    """
    rng = np.random.default_rng(0)
    increasing = np.arange(row_count)[:, None] + rng.normal(size=(row_count, 8))
    tables = {
        "power": increasing.round() * [1, 0, -1, 0, 1, -1, 1, -1],
        "miniboone": rng.normal(3, 2, (row_count, 43)),
    }
    for name, rows in tables.items():
        (output_directory / name).mkdir(parents=True)
        np.save(output_directory / name / "data.npy", rows)
    (output_directory / "BSDS300").mkdir()
    with h5py.File(output_directory / "BSDS300/BSDS300.hdf5", "w") as file:
        for name, size in [("train", row_count), ("validation", 20), ("test", 20)]:
            tables[name] = rng.normal(0, 0.1, (size, 63))
            file[name] = tables[name]
    return tables
