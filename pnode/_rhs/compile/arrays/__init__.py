"""Lowering of the operators on small CPU tensors to NumPy.

A call of a PyTorch operator costs 2 to 8 microseconds before it computes anything, and a call of a
NumPy function a quarter of that. `kernels` expresses operators in terms of the symbolic arrays of
`builder`, and `lowering` substitutes those expressions in a joint graph. Any other operator stays
in PyTorch, on tensors that share their memory with the arrays.
"""
