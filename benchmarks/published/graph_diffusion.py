"""A node classifier after "GRAND: Graph Neural Diffusion" (Chamberlain et al., 2021).

This is the linear variant, on a random graph with as many nodes and edges as Cora.
"""

import torch
from torch import nn

NODE_COUNT = 2708
EDGE_COUNT = 5278
FEATURE_COUNT = 128
HIDDEN_SIZE = 64
CLASS_COUNT = 7
MAX_EVALUATION_COUNT = 5000


def make_normalized_adjacency():
    """Return the row-normalized COO matrix of a random undirected graph with self-loops."""
    edges = torch.randint(NODE_COUNT, (2, EDGE_COUNT))
    indices = torch.cat([edges, edges.flip(0), torch.arange(NODE_COUNT).expand(2, -1)], 1)
    weights = 1 / indices[0].bincount()[indices[0]]
    shape = (NODE_COUNT, NODE_COUNT)
    return torch.sparse_coo_tensor(indices, weights, shape, check_invariants=True).coalesce()


class DiffusionField(nn.Module):
    """Diffusion with a source term, which the block sets before each solve."""

    def __init__(self, options):
        super().__init__()
        self.options = options
        self.register_buffer("adjacency", make_normalized_adjacency())
        self.alpha = nn.Parameter(torch.tensor(0.0))
        self.beta = nn.Parameter(torch.tensor(0.1))
        self.x0 = None
        self.nfe = 0

    def forward(self, t, x):
        if self.nfe > self.options["max_nfe"]:
            raise RuntimeError("The solve exceeded max_nfe evaluations.")
        self.nfe += 1
        slope = torch.sigmoid(self.alpha) * (torch.sparse.mm(self.adjacency, x) - x)
        if self.options["add_source"]:
            slope = slope + self.beta * self.x0
        return slope


class GraphDiffusionNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(FEATURE_COUNT, HIDDEN_SIZE)
        self.odefunc = DiffusionField({"max_nfe": MAX_EVALUATION_COUNT, "add_source": True})
        self.decoder = nn.Linear(HIDDEN_SIZE, CLASS_COUNT)
        self.register_buffer("features", torch.randn(NODE_COUNT, FEATURE_COUNT))
        self.register_buffer("labels", torch.randint(CLASS_COUNT, (NODE_COUNT,)))
        self.register_buffer("times", torch.tensor([0.0, 4.0]))

    def forward(self, odeint):
        x = self.encoder(self.features)
        self.odefunc.nfe = 0
        self.odefunc.x0 = x.clone().detach()
        z = odeint(self.odefunc, x, self.times, method="dopri5", rtol=1e-4, atol=1e-4)[1]
        logits = self.decoder(torch.relu(z))
        return nn.functional.cross_entropy(logits, self.labels), logits
