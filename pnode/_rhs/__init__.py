"""Evaluation of the right-hand side f and of its vector-Jacobian products (VJPs).

`base` defines the `Evaluator` interface, which `eager` implements with the autograd engine and
`compile` with a traced graph. Both use `captures`, which finds the values that f reads besides its
arguments, and `graph`, which delimits and inspects autograd graphs. Nothing here calls PETSc.
"""
