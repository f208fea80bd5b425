"""Tools that delimit, inspect and differentiate the autograd graph of one evaluation of f."""
