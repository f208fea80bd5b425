"""Eager evaluation of f, differentiated by the autograd engine."""
