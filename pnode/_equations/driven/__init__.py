"""Stochastic and controlled equations, as ordinary equations whose slope reads a driving path."""
