"""The values that f reads besides its arguments, and f's side effects on them.

A recomputation in the backward pass must evaluate f under the conditions of the forward pass.
`values` finds what f captures, and `replay` repeats that quickly. `bindings` restores its
attributes and variables, `side_effects` restores its RNG state and buffers, and `versions` detects
changes that cannot be undone.
"""
