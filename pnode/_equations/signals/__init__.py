"""Sampled inputs, and the breakpoints that they add to the time grid."""
