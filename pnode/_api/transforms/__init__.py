"""Solves under `torch.func` transforms.

PETSc needs plain tensors, so every solve runs with the transforms suspended:

1. `substitution` replaces the transformed tensors that the equation captures by plain ones.
2. `batch` solves for one sample of the enclosing `vmap` calls, or with `vectorizer` for all.
3. `recording` runs the first solve, finds its inputs, and repeats it when a derivative needs that.
4. `derivatives` computes batches of VJPs, JVPs and Hessian-vector products from a recording.
5. `function` is the `autograd.Function` that gives these operations their rules for each transform.

`dispatch` has the entry point.
"""
