"""The compiler that runs f and its VJP as straight-line calls of kernels.

A solve passes through the modules in this order:

1. `policy` decides whether to trace f by default, from `conditions`, `amortization` and the static
   analysis in `purity`. `reporting` tells the user the outcome.
2. `probe` evaluates f under a `guard` to record its `signature`, under which `cache` looks up a
   trace. The guard intercepts f's side effects, and records the additions to its `counters`.
3. On a cache miss, `capture` records the joint graph of f and its VJP, and `validation` checks it.
4. `deferred_gradients`, `passes` and `lowering` optimize the graph, and `codegen` generates Python.
   `arrays` lowers the operators on small tensors to NumPy.
5. With `compile=True`, `inductor` compiles the graph of a large state or a GPU state to kernels.
6. `evaluator` runs those kernels, or else the generated program, at each stage.
"""
