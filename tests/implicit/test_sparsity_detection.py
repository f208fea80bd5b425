"""The entries of a matrix are recovered from a few products with its transpose."""

import numpy as np
import pytest
import scipy.sparse

from pnode._core.communicator import SERIAL_COMMUNICATOR
from pnode._implicit.sparse_jacobian import ColoredPattern
from pnode._implicit.sparsity import detect_entries, estimate_row_entries
from pnode._petsc.sparse import Partition


def make_stencil(*shape):
    """Return the periodic Laplacian, whose equal entries are the worst case for decoding."""
    matrix = scipy.sparse.csr_array((1, 1))
    for length in shape:
        offsets = [1 - length, -1, 0, 1, length - 1]
        axis = scipy.sparse.diags_array([1.0, 1, -2, 1, 1], offsets=offsets, shape=(length, length))
        matrix = scipy.sparse.kronsum(matrix, axis)
    return matrix.tocsr()


def make_graph(size=3000, decades=0):
    """Return a nonsymmetric random matrix, whose entries span `decades` orders of magnitude."""
    generator = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((size, size), density=6 / size, format="csr", rng=generator)
    matrix.data = 10 ** generator.uniform(-decades, 0, matrix.nnz)
    return matrix + scipy.sparse.eye_array(size)


def add_dense_row(matrix):
    matrix = matrix.tolil()
    matrix[17] = 0.5
    return matrix.tocsr()


class TransposeProduct:
    def __init__(self, matrix, dtype=np.float64, mean_weight=0.0):
        self.call_count = 0
        self.partition = Partition.from_local_size(SERIAL_COMMUNICATOR, matrix.shape[0])
        self._transpose = matrix.T.astype(dtype)
        self._mean_weight = mean_weight

    def __call__(self, v):
        self.call_count += 1
        product = self._transpose @ v.astype(self._transpose.dtype)
        return product.astype(float) + self._mean_weight * v.mean()

    def detect_entries(self):
        row_entry_count = estimate_row_entries(self, self.partition)
        eps = float(np.finfo(self._transpose.dtype).eps)
        return detect_entries(self, self.partition, row_entry_count, eps)


def to_matrix(entries, shape):
    return scipy.sparse.csr_array((entries.values, (entries.rows, entries.columns)), shape)


@pytest.mark.parametrize(
    ("make_matrix", "dtype"),
    [
        pytest.param(lambda: make_stencil(3), np.float64, id="tiny"),
        pytest.param(lambda: make_stencil(1000), np.float64, id="1-D"),
        pytest.param(lambda: make_stencil(77, 55), np.float64, id="2-D"),
        pytest.param(lambda: make_stencil(64, 64), np.float32, id="2-D-float32"),
        pytest.param(lambda: make_stencil(13, 11, 17), np.float64, id="3-D"),
        pytest.param(make_graph, np.float32, id="graph-float32"),
        pytest.param(lambda: make_graph(decades=6), np.float64, id="graph-disparate-scales"),
        pytest.param(lambda: add_dense_row(make_stencil(30, 30)), np.float64, id="dense-row"),
    ],
)
def test_detection_and_coloring_recover_matrix(make_matrix, dtype):
    matrix = make_matrix()
    product = TransposeProduct(matrix, dtype)
    entries = product.detect_entries()
    assert len(entries.values) == matrix.count_nonzero()
    assert product.call_count < 600
    colored = ColoredPattern(entries, product.partition).compute_entries(product)
    assert abs(to_matrix(colored, matrix.shape) - matrix.astype(dtype)).max() == 0


def test_product_count_is_nearly_independent_of_size():
    products = [TransposeProduct(make_stencil(length, length)) for length in (32, 128)]
    for product in products:
        pattern = ColoredPattern(product.detect_entries(), product.partition)
        assert product.call_count < 200
        product.call_count = 0
        pattern.compute_entries(product)
        assert product.call_count <= 12


def test_weak_coupling_of_all_unknowns_is_omitted():
    matrix = make_stencil(40, 40)
    entries = TransposeProduct(matrix, mean_weight=1e-3).detect_entries()
    assert abs(to_matrix(entries, matrix.shape) - matrix).max() < 1e-3
    assert len(entries.values) < 1.01 * matrix.nnz


def test_dense_column_is_omitted():
    matrix = add_dense_row(make_stencil(40, 40)).T
    entries = TransposeProduct(matrix).detect_entries()
    error = abs(to_matrix(entries, matrix.shape) - matrix).tocoo()
    assert set(error.col[error.data > 1e-12]) == {17}


def test_strong_coupling_of_all_unknowns_gives_no_pattern():
    product = TransposeProduct(make_stencil(40, 40), mean_weight=1e3)
    assert estimate_row_entries(product, product.partition) == 1600
    assert detect_entries(product, product.partition, 5, 1e-16) is None
