"""The nonlinear solve in one stage of an implicit method, and its adjoint.

A stage finds the slope `k` for which `R(t, z + a k, k) = 0`. Here `z` is the explicit part of the
stage value, `a` is the signed step size times the diagonal entry of the tableau, and
`R = k - f(t, y)` for an explicit ODE. The Newton matrix is `A = dR/dk + a dR/dy`. Times and slopes
in this package are physical, not offsets in the direction of the solve.

Modules:
    newton: The callbacks of PETSc's SNES for one stage.
    convergence: The convergence test of the Newton iteration.
    adjoint: The transposed solve, with iterative refinement.
    stage_vjp: The VJP that gives both the residual of that solve and the gradients.
    stage_cache: Factorizations that several backward passes share.
    linearization: Jacobian products of one evaluation of f.
    differentiable_kernels: Double backward through a traced VJP.
    preconditioner: Selection of an approximate inverse of `A`.
    lagged: Reuse of a PETSc PC, or of the user's preconditioner, while it works.
    sparse_jacobian: Assembly of a sparse `A` by coloring.
    sparsity: Detection of its pattern.
    geometry: The fields and the grid hierarchy of a state.
    user_matrices: The user's patterns, matrices and inverses.
    structure: Detection of independent groups of unknowns.
    blocks: Block-diagonal Jacobians and their factorization.
    block_selection: The choice of those blocks.
    projection: Projectors onto the algebraic variables of a DAE.
"""
