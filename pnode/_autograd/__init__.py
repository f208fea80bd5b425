"""The nodes that connect a solve to torch's autograd graph."""
