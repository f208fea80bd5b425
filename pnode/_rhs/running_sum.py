"""A sum of many gradients whose rounding error does not grow with their number."""

import torch
from torch import Tensor

from pnode._rhs.cpu_kernels import sum_outer_products

MAX_TERMS_PER_BLOCK = 1024
_BLOCK_DTYPES = (torch.float32, torch.float64)


class RunningSum:
    """A sum that adds terms in at least single precision, and blocks of terms in double precision.

    Accumulated in the dtype of its terms, a half-precision sum stops growing after a few hundred
    terms, and a single-precision sum has an error of 1% after a million.
    """

    def __init__(self) -> None:
        self._dtype: torch.dtype | None = None  # The dtype of the terms and of the result.
        self._block: Tensor | None = None  # The sum of the current block.
        self._term_count = 0
        self._finished_blocks: Tensor | None = None  # The sum of all earlier blocks.

    def add(self, term: Tensor) -> None:
        """Add a dense or sparse `term`, without modifying it or keeping a reference to it."""
        if self._block is None:
            self._dtype = term.dtype
            self._block = term.to(torch.promote_types(term.dtype, torch.float32), copy=True)
        elif self._block.is_sparse:
            self._block = term + self._block
        else:
            self._block.add_(term)
        self._count_term()

    def adopt(self, term: Tensor) -> None:
        """Add a dense `term` that the caller no longer uses, so that it need not be copied."""
        if self._block is None and term.dtype in _BLOCK_DTYPES:
            self._dtype = term.dtype
            self._block = term
            self._count_term()
        else:
            self.add(term)

    def add_product(self, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right`."""
        if self._block is None:
            self.adopt(sum_outer_products(left, right))
            self._dtype = left.dtype  # Autocast may have lowered the dtype of the product.
        else:
            self._block = sum_outer_products(left, right, self._block.to_dense())
            self._count_term()

    def add_rows(self, shape: torch.Size, index: Tensor, rows: Tensor) -> None:
        """Add a term of this `shape` that is zero except for `rows` at `index`.

        It does not count toward `MAX_TERMS_PER_BLOCK`, because finishing a block costs as much as
        adding a dense term.
        """
        if self._block is None:
            self._dtype = rows.dtype
            block_dtype = torch.promote_types(rows.dtype, torch.float32)
            self._block = rows.new_zeros(shape, dtype=block_dtype)
        self._block = self._block.to_dense().index_add_(0, index, rows.to(self._block.dtype))

    def _count_term(self) -> None:
        self._term_count += 1
        if self._term_count % MAX_TERMS_PER_BLOCK == 0:
            self._finish_block()

    def _finish_block(self) -> None:
        """Add the current block to the earlier ones, unless it is sparse or in double precision."""
        block = self._block
        if block is None or block.layout != torch.strided or block.dtype.to_real() == torch.float64:
            return
        if self._finished_blocks is None:
            self._finished_blocks = block.to(torch.promote_types(block.dtype, torch.float64))
        else:
            self._finished_blocks.add_(block)
        self._block = None

    def get_result(self) -> Tensor | None:
        """Return the sum in the dtype of its terms, or None if there were none."""
        total = self._block
        if self._finished_blocks is not None:
            total = self._finished_blocks if total is None else self._finished_blocks + total
        if total is None or total.dtype == self._dtype:
            return total
        return total.to(self._dtype)
