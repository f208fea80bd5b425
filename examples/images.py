"""Loaders for CIFAR-10 (Krizhevsky, 2009) and Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

Each loader takes the data directory, and returns the training set and the test set, each as
(images, labels). Images are uint8 tensors of shape (count, channels, height, width).
"""

import gzip
import pickle

import numpy as np
import torch
from dataset_files import exit_on_read_error, find_data_file

CIFAR_DOWNLOAD_HINT = (
    "Unpack cifar-10-python.tar.gz or cifar-10-binary.tar.gz, from "
    "https://www.cs.toronto.edu/~kriz/cifar.html, and pass the result as --data-directory."
)
FASHION_DOWNLOAD_HINT = (
    "Install Debian's dataset-fashion-mnist, or pass as --data-directory the directory with the "
    "four idx files of https://github.com/zalandoresearch/fashion-mnist."
)
CLASS_COUNT = 10
CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32  # The label, then the pixels.
IDX_UINT8_MAGIC = 0x800  # An idx file's magic number is this plus its number of dimensions.


def make_labeled_tensors(images, labels):
    """Convert the arrays to tensors, or raise `ValueError` if the labels do not match."""
    if len(images) == 0 or len(images) != len(labels) or labels.max() >= CLASS_COUNT:
        raise ValueError(f"expected one label from 0 to {CLASS_COUNT - 1} for each image")
    return torch.tensor(images), torch.tensor(labels, dtype=torch.int64)


def read_cifar_batch(path):
    """Read one batch file of CIFAR-10, in the binary or the pickle format."""
    with exit_on_read_error(path, CIFAR_DOWNLOAD_HINT):
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, CIFAR_RECORD_BYTES)
            labels = records[:, 0]
            pixels = records[:, 1:]
        else:
            # Unpickling can execute code. Use the binary format if the source is not trusted.
            batch = pickle.loads(path.read_bytes(), encoding="bytes")
            pixels = batch[b"data"]
            labels = np.array(batch[b"labels"])
        return make_labeled_tensors(pixels.reshape(-1, 3, 32, 32), labels)


def load_cifar10(data_directory):
    """Load the five training batches and the test batch of CIFAR-10."""
    file_names = ["test_batch.bin", "test_batch"]
    test_path = find_data_file(data_directory, file_names, CIFAR_DOWNLOAD_HINT)
    batches = [read_cifar_batch(test_path.with_stem(f"data_batch_{i}")) for i in range(1, 6)]
    images, labels = zip(*batches, strict=True)
    return (torch.cat(images), torch.cat(labels)), read_cifar_batch(test_path)


def read_idx_array(data_directory, name, dimension_count):
    """Read the uint8 array of the idx file whose name starts with `name`, gzipped or not."""
    file_name = f"{name}-idx{dimension_count}-ubyte"
    path = find_data_file(data_directory, [f"{file_name}.gz", file_name], FASHION_DOWNLOAD_HINT)
    with exit_on_read_error(path, FASHION_DOWNLOAD_HINT):
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
        header = np.frombuffer(content, ">u4", count=1 + dimension_count)
        magic, *shape = header
        if magic != IDX_UINT8_MAGIC + dimension_count:
            raise ValueError(f"not an idx file of uint8 with {dimension_count} dimensions")
        return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(shape)


def load_fashion_mnist(data_directory):
    """Load the four idx files of Fashion-MNIST."""

    def load_subset(name):
        images = read_idx_array(data_directory, f"{name}-images", dimension_count=3)
        labels = read_idx_array(data_directory, f"{name}-labels", dimension_count=1)
        with exit_on_read_error(data_directory, FASHION_DOWNLOAD_HINT):
            return make_labeled_tensors(images[:, None], labels)

    return load_subset("train"), load_subset("t10k")


LOADERS = {"fashion-mnist": load_fashion_mnist, "cifar10": load_cifar10}
