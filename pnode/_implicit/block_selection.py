"""The choice of the dense diagonal blocks of a Jacobian, within the limits on time and memory."""

import math

from pnode._core.layout import HOST, StateLayout
from pnode._core.system_memory import get_available_memory
from pnode._implicit.blocks import MAX_SMALL_ORDER, BlockJacobian, are_blocks_identical
from pnode._implicit.linearization import Linearization
from pnode._implicit.structure import find_independent_dims, get_block_indices, get_candidate_dims

# For each entry of a block: the Jacobians, the Newton matrix and its factors, in either pass.
_BYTES_PER_ENTRY = 6 * 8
_ALWAYS_ALLOWED_BYTES = 2**26  # Blocks up to this size are exempt from all memory limits.
_MAX_AUTO_BYTES = 3 * 2**29  # Above this size, "auto" uses GMRES without a preconditioner.

# The cost model. The work of a factorization is the sum of the cubes of the blocks' orders.
_MAX_CHEAP_WORK = 2e8  # About 10 ms. Up to this, "auto" factors without trying GMRES first.
_WORK_PER_PRODUCT = 5e6  # The overhead of one Jacobian product, in the same unit.
_WORK_PER_PRODUCT_ENTRY = 300  # Its additional cost for each unknown.
ROWS_PER_PRODUCT = 4  # So many vectorized Jacobian rows cost as much as one product.
# GMRES may use this fraction of a factorization's cost, since the factors serve several steps.
_KRYLOV_COST_FRACTION = 1 / 4
_MIN_KRYLOV_LIMIT = 100
_MAX_KRYLOV_LIMIT = 2000


def get_memory_limit(budget_bytes: float) -> float:
    """Return the memory that a matrix or a factorization may take unless the user requests it."""
    return max(min(budget_bytes, get_available_memory(HOST) / 2), _ALWAYS_ALLOWED_BYTES)


class BlockSelector:
    """Computes the diagonal blocks of the Jacobian on this rank, or declines to.

    Args:
        layout: The layout of the state.
        linear_solver: "auto", "batched" or "dense".
        budget_bytes: The memory limit for the blocks that "auto" computes.
        is_required: Whether `compute_jacobian` must not decline.

    Attributes:
        needs_factorization: Set this once GMRES has used `krylov_limit`.
        krylov_limit: The iterations of GMRES that cost as much as the blocks that were last
            declined. It is infinite if they were not declined, or would not fit in memory.
        order: The order of the latest blocks.

    Raises:
        ValueError: If `linear_solver` does not suit the size or the shape of the state.
    """

    def __init__(
        self, layout: StateLayout, linear_solver: str, budget_bytes: float, *, is_required: bool
    ) -> None:
        self.needs_factorization = False
        self.krylov_limit = math.inf
        self.order = 0
        self._layout = layout
        self._linear_solver = linear_solver
        self._budget_bytes = budget_bytes
        self._is_required = is_required or linear_solver != "auto"
        self._independent_dims: frozenset[int] | None = None
        if linear_solver == "dense":
            self._check_memory(layout.size**2)
        if linear_solver == "batched":
            has_multiple_samples = 0 in get_candidate_dims(layout)
            has_at_most_one_sample = layout.leaves[0].shape[:1] in ((0,), (1,))
            if not (has_multiple_samples or has_at_most_one_sample):
                shapes = [tuple(leaf.shape) for leaf in layout.leaves]
                raise ValueError(
                    'linear_solver="batched" needs the batch as the first dimension of every '
                    f'tensor of y0, but the shapes are {shapes}. Pass linear_solver="auto".'
                )

    def compute_jacobian(self, linearization: Linearization) -> BlockJacobian | None:
        """Return the Jacobian in its smallest blocks, or None to use unpreconditioned GMRES."""
        self.krylov_limit = math.inf
        if self._linear_solver == "dense":
            return self._compute_blocks(linearization, frozenset())
        # An earlier structure may not hold here, as when a coupling term starts at zero.
        previous_dims = self._independent_dims
        if previous_dims is not None:
            jacobian = self._compute_blocks(linearization, previous_dims)
            if jacobian is None or jacobian.is_block_diagonal:
                return jacobian
        dims = find_independent_dims(linearization, self._layout)
        if previous_dims is not None:
            dims &= previous_dims
        if self._linear_solver == "batched" and 0 in get_candidate_dims(self._layout):
            dims |= {0}
        self._independent_dims = dims
        return self._compute_blocks(linearization, dims)

    def _compute_blocks(
        self, linearization: Linearization, dims: frozenset[int]
    ) -> BlockJacobian | None:
        """Return one block for each index along `dims`, or None if "auto" prefers GMRES."""
        layout = self._layout
        group_count = math.prod(layout.leaves[0].shape[dim] for dim in dims)
        order = layout.size // group_count
        self.order = order
        block_indices = get_block_indices(layout, dims)
        is_small = order <= MAX_SMALL_ORDER
        blocks_identical = (
            group_count > 1
            and not is_small
            and are_blocks_identical(linearization, layout, block_indices)
        )
        entry_count = order * order * (1 if blocks_identical else group_count)
        factorization_work = entry_count * order
        if is_small or self._is_required:
            self._check_memory(entry_count)
        elif self._exceeds_budget(entry_count):
            return None
        elif factorization_work > _MAX_CHEAP_WORK and not self.needs_factorization:
            product_work = _WORK_PER_PRODUCT + _WORK_PER_PRODUCT_ENTRY * layout.size
            cost = order / ROWS_PER_PRODUCT + factorization_work / product_work
            limit = max(_KRYLOV_COST_FRACTION * cost, _MIN_KRYLOV_LIMIT)
            self.krylov_limit = min(limit, _MAX_KRYLOV_LIMIT)
            return None
        jacobian = BlockJacobian(
            linearization, layout, block_indices, blocks_identical=blocks_identical
        )
        jacobian.check_structure(linearization)
        return jacobian

    def _exceeds_budget(self, entry_count: int) -> bool:
        """Return whether blocks with `entry_count` entries are too large for "auto"."""
        required_bytes = _BYTES_PER_ENTRY * entry_count
        if required_bytes <= _ALWAYS_ALLOWED_BYTES:
            return False
        return required_bytes > min(_MAX_AUTO_BYTES, get_memory_limit(self._budget_bytes))

    def _check_memory(self, entry_count: int) -> None:
        """Raise ValueError if blocks with `entry_count` entries exceed the available memory."""
        required_bytes = _BYTES_PER_ENTRY * entry_count
        if required_bytes <= _ALWAYS_ALLOWED_BYTES:
            return
        available_bytes = get_available_memory(HOST)
        if required_bytes > available_bytes:
            raise ValueError(
                f"A dense Jacobian for {self._layout.size:,} unknowns needs "
                f"{required_bytes / 2**30:,.1f} GiB, but only {available_bytes / 2**30:,.1f} GiB "
                'are free. Pass linear_solver="gmres" without -pc_type, a sparse pattern as '
                "jacobian_sparsity, or a custom preconditioner as linear_solver."
            )
