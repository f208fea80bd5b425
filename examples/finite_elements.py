"""Learn the reaction term of a finite-element model on an unstructured mesh.

Linear elements turn u' = d laplace(u) + r(u), on a disk with a hole and with no flux through its
boundary, into M u' = -d K u + M r(u). The mass M and the stiffness K are PETSc matrices whose rows
are distributed over the ranks. The model learns r, as a neural network, and the diffusivity d:

    python examples/finite_elements.py
    mpiexec -n 2 python examples/finite_elements.py -log_view
"""

import numpy as np
import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure
from matplotlib.tri import Triangulation
from mpi4py import MPI
from petsc4py import PETSc
from torch import nn

import pnode
from pnode.distributed import Grid, all_sum, replicate

COMM = MPI.COMM_WORLD
IS_ROOT_RANK = COMM.rank == 0
HOLE_CENTER = 0.3 + 0.1j  # Points of the plane are complex numbers.
HOLE_RADIUS = 0.25
TRUE_DIFFUSIVITY = 0.02
INITIAL_DIFFUSIVITY = 0.05
STEP_SIZE = 0.25
TRAIN_TIMES = [0, 0.25, 0.5, 1]
FORECAST_TIMES = [0, 4]


def make_mesh(node_count):
    """Triangulate about `node_count` points of the unit disk outside the hole."""
    spacing = np.sqrt(np.pi / node_count)
    indices = np.arange(node_count)
    points = np.sqrt(indices / node_count) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * indices)
    is_interior = (abs(points) < 1 - spacing / 2) & (
        abs(points - HOLE_CENTER) > HOLE_RADIUS + spacing / 2
    )

    def make_circle(radius):
        point_count = round(2 * np.pi * radius / spacing)
        return radius * np.exp(2j * np.pi * np.arange(point_count) / point_count)

    boundaries = [make_circle(1), HOLE_CENTER + make_circle(HOLE_RADIUS)]
    # Sorting by x makes each rank's range of nodes a strip of the disk.
    points = np.sort(np.concatenate([points[is_interior], *boundaries]))
    triangles = Triangulation(points.real, points.imag).triangles
    is_outside_hole = abs(points[triangles].mean(1) - HOLE_CENTER) > HOLE_RADIUS
    return Triangulation(points.real, points.imag, triangles[is_outside_hole])


def assemble_matrices(mesh, local_node_count):
    """Return the mass and stiffness matrices. Each rank assembles a part of the triangles."""
    triangles = np.array_split(mesh.triangles, COMM.size)[COMM.rank]
    corners = (mesh.x + 1j * mesh.y)[triangles]
    edges = np.roll(corners, 1, 1) - np.roll(corners, -1, 1)  # Each is opposite its corner.
    areas = abs((edges[:, 0].conj() * edges[:, 1]).imag)[:, None, None] / 2
    element_masses = areas * (1 + np.eye(3)) / 12
    element_stiffnesses = (edges[:, :, None].conj() * edges[:, None, :]).real / (4 * areas)

    def assemble_matrix(element_matrices):
        sizes = (local_node_count, len(mesh.x))
        matrix = PETSc.Mat().create(COMM)
        matrix.setSizes((sizes, sizes))
        matrix.setType("aij")
        rows = triangles.repeat(3, 1).ravel().astype(PETSc.IntType)
        columns = np.tile(triangles, 3).ravel().astype(PETSc.IntType)
        matrix.setPreallocationCOO(rows, columns)
        matrix.setValuesCOO(element_matrices.ravel())
        return matrix

    return assemble_matrix(element_masses), assemble_matrix(element_stiffnesses)


class FiniteElementModel(nn.Module):
    """The equation for nodal values of shape (batch, nodes of this rank)."""

    def __init__(self, mass_matrix, stiffness_matrix, reaction, diffusivity):
        super().__init__()
        self.mass = pnode.MatrixOperator(mass_matrix)
        self.stiffness = pnode.MatrixOperator(stiffness_matrix)
        self.sparsity = mass_matrix  # Both matrices couple the nodes that share a triangle.
        self.reaction = reaction
        self.log_diffusivity = nn.Parameter(torch.tensor(diffusivity).log())

    def compute_diffusion(self, t, u):
        return -self.log_diffusivity.exp() * self.stiffness(u)

    def compute_reaction(self, t, u):
        return self.mass(self.reaction(u.unsqueeze(-1)).squeeze(-1))

    def solve_fields(self, u0, t):
        """Return this rank's nodal values at the times `t`. Collective."""
        equation = pnode.IMEX(self.compute_diffusion, self.compute_reaction, mass=self.mass)
        return pnode.solve(
            equation,
            u0,
            t,
            method="imex2",
            step_size=STEP_SIZE,
            linear_solver="sparse",
            jacobian_sparsity=self.sparsity,
            comm=COMM,
        ).ys


def compute_true_reaction(u):
    """Return a bistable reaction term, with the stable states -1 and 1."""
    return (1 - u**2) * (u + 0.2)


def sample_initial_fields(mesh, batch_size):
    """Return smooth random fields on the whole mesh. Every rank draws the same numbers."""
    wave_count = 12
    coordinates = torch.tensor(np.stack([mesh.x, mesh.y]))
    wave_vectors = 4 * torch.randn(batch_size, wave_count, 2)
    phases = 2 * torch.pi * torch.rand(batch_size, wave_count, 1)
    return 1.1 * (0.4 * (wave_vectors @ coordinates + phases).cos().sum(1)).tanh()


def plot_results(mesh, true_solution, forecast, reaction):
    """Plot the start of the forecast, its true and learned ends, and both reaction terms."""
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    *panels, reaction_axes = figure.subplots(1, 4)
    fields = {
        "start, not seen in training": true_solution[0, 0],
        f"true, t = {FORECAST_TIMES[-1]}": true_solution[-1, 0],
        f"learned, t = {FORECAST_TIMES[-1]}": forecast[-1, 0],
    }
    for axes, (title, field) in zip(panels, fields.items(), strict=True):
        image = axes.tripcolor(mesh, field, shading="gouraud", vmin=-1.1, vmax=1.1, cmap="RdBu_r")
        axes.triplot(mesh, color="black", linewidth=0.15)
        axes.set(title=title, aspect="equal")
        axes.set_axis_off()
    figure.colorbar(image, ax=panels, label="u")
    u = torch.linspace(-1, 1, 100).unsqueeze(-1)
    reaction_axes.plot(u, compute_true_reaction(u), label="true")
    reaction_axes.plot(u, reaction(u), "--", label="learned")
    reaction_axes.set(title="reaction term", xlabel="u")
    reaction_axes.legend()
    return figure


def main():
    arguments = initialize_example(__doc__, "finite_elements", iterations=150, nodes=1000)
    torch.set_default_dtype(torch.float64)
    mesh = make_mesh(arguments.nodes)
    nodes = Grid(len(mesh.x), COMM)  # Assigns a range of node indices to each rank.
    matrices = assemble_matrices(mesh, *nodes.local_shape)
    train_u0 = nodes.local(sample_initial_fields(mesh, batch_size=1))
    test_u0 = nodes.local(sample_initial_fields(mesh, batch_size=1))
    true_model = FiniteElementModel(*matrices, compute_true_reaction, TRUE_DIFFUSIVITY)
    with torch.no_grad():
        observations = true_model.solve_fields(train_u0, TRAIN_TIMES)

    reaction = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    nn.init.normal_(reaction[0].weight, std=1.5)  # Small weights would start almost linear.
    model = FiniteElementModel(*matrices, reaction, INITIAL_DIFFUSIVITY)
    # The line search needs the whole loss on every rank. Each rank then backpropagates all of it,
    # so the gradients are averaged.
    replicate(model, COMM, reduce="mean")

    def compute_loss():
        error = model.solve_fields(train_u0, TRAIN_TIMES) - observations
        return all_sum((error * model.mass(error)).sum(), COMM).log()  # Of the squared L2 norms.

    minimize_with_lbfgs(
        compute_loss, model.parameters(), arguments.iterations, shows_progress=IS_ROOT_RANK
    )

    with torch.no_grad():
        true_solution = nodes.gather(true_model.solve_fields(test_u0, FORECAST_TIMES))
        forecast = nodes.gather(model.solve_fields(test_u0, FORECAST_TIMES))
        if IS_ROOT_RANK:
            print(
                f"Diffusivity: learned {model.log_diffusivity.exp():.4f}, true {TRUE_DIFFUSIVITY}"
            )
            error = (forecast - true_solution)[-1].norm() / true_solution[-1].norm()
            print(f"Relative error of the forecast: {error:.2%}")
            save_figure(plot_results(mesh, true_solution, forecast, reaction), arguments.plot)


if __name__ == "__main__":
    main()
