"""Coefficients of Runge-Kutta methods: tableaus, interpolants and error estimation rules.

This package only computes coefficients. The steps are taken by `pnode._integrator`.
"""
