"""Models from the literature, for `workloads.ModelWorkload`.

Each is written from its paper's description, with sizes that suit one CPU core and with synthetic
data. They follow the conventions of research code for torchdiffeq, such as evaluation counters,
wrapper modules and tuple states, whether or not pnode can trace those.
"""
