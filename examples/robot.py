"""Train the body and the control of a mass-spring robot to move to the right.

The body's parameters are the initial positions of its masses and the stiffness of its springs. The
control is a periodic `Signal` that changes each spring's natural length, and its mean square is a
running cost.

This is inspired by Hermans et al., "Automated design of complex dynamic systems" (2014), whose
exact model we do not have.
"""

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import softplus
from tqdm import trange

import pnode

NOMINAL_POSITIONS = torch.tensor([[0.0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]])
MASS_COUNT = len(NOMINAL_POSITIONS)
# The index pairs of masses that are horizontal, vertical or diagonal neighbors.
SPRINGS = (torch.cdist(NOMINAL_POSITIONS, NOMINAL_POSITIONS) < 1.5).triu(1).nonzero()
# Multiplying positions by this (springs, masses) matrix gives each spring's end-to-end vector.
INCIDENCE_MATRIX = torch.eye(MASS_COUNT)[SPRINGS[:, 1]] - torch.eye(MASS_COUNT)[SPRINGS[:, 0]]
VERTICAL = torch.tensor([0.0, 1.0])

GRAVITY = 9.81
DRAG_COEFFICIENT = 2.0  # With less drag the gaits are chaotic, and their gradients are useless.
SPRING_DAMPING = 3
GROUND_STIFFNESS = 400
FRICTION_COEFFICIENT = 0.8

MAX_POSITION_OFFSET = 0.35
MIN_STIFFNESS = 40
STIFFNESS_RANGE = 160
MAX_ACTUATION = 0.2  # As a fraction of the natural length.
CONTROL_PERIOD = 1.0
SAMPLES_PER_PERIOD = 5

TRAIN_PERIOD_COUNT = 4
TEST_PERIOD_COUNT = 8
EFFORT_WEIGHT = 10


class Robot(nn.Module):
    """The parameters are unconstrained. `forward` maps them to bounded physical values."""

    def __init__(self):
        super().__init__()
        self.raw_offsets = nn.Parameter(torch.zeros_like(NOMINAL_POSITIONS))
        self.raw_stiffness = nn.Parameter(torch.zeros(len(SPRINGS)))
        self.raw_control = nn.Parameter(0.1 * torch.randn(SAMPLES_PER_PERIOD, len(SPRINGS)))

    def forward(self, period_count):
        """Return the positions at the start and after each period, and the mean control effort."""
        initial_positions = NOMINAL_POSITIONS + MAX_POSITION_OFFSET * self.raw_offsets.tanh()
        # The lowest mass starts on the ground.
        initial_positions = initial_positions - initial_positions[:, 1].min() * VERTICAL
        natural_lengths = (INCIDENCE_MATRIX @ initial_positions).norm(dim=1)
        stiffness = MIN_STIFFNESS + STIFFNESS_RANGE * self.raw_stiffness.sigmoid()

        sample_count = SAMPLES_PER_PERIOD * period_count + 1
        sample_times = torch.arange(sample_count) * (CONTROL_PERIOD / SAMPLES_PER_PERIOD)
        samples = MAX_ACTUATION * self.raw_control.tanh().repeat(period_count + 1, 1)[:sample_count]
        control = pnode.Signal(sample_times, samples, "cubic")

        def compute_rhs(t, y):
            positions, velocities = y
            spring_vectors = INCIDENCE_MATRIX @ positions
            lengths = spring_vectors.norm(dim=1)
            directions = spring_vectors / lengths[:, None]
            elastic_tensions = stiffness * (lengths - natural_lengths * (1 + control(t)))
            extension_rates = (INCIDENCE_MATRIX @ velocities * directions).sum(1)
            tensions = elastic_tensions + SPRING_DAMPING * extension_rates

            # Contact and friction are smoothed, so that the solution is differentiable.
            penetrations = softplus(-positions[:, 1], beta=40)
            normal_forces = GROUND_STIFFNESS * penetrations * (1 - 0.5 * velocities[:, 1].tanh())
            friction_forces = -FRICTION_COEFFICIENT * normal_forces * (3 * velocities[:, 0]).tanh()
            accelerations = (
                torch.stack([friction_forces, normal_forces], 1)
                - INCIDENCE_MATRIX.T @ (tensions[:, None] * directions)
                - GRAVITY * VERTICAL
                - DRAG_COEFFICIENT * velocities
            )
            return velocities, accelerations

        def compute_effort_rate(t, y):
            return control(t).square().mean() / sample_times[-1]

        solution = pnode.solve(
            compute_rhs,
            (initial_positions, torch.zeros_like(initial_positions)),
            sample_times[::SAMPLES_PER_PERIOD],
            method="rk4",
            step_size=0.025,
            cost=compute_effort_rate,
            compile=True,
        )
        return solution.ys[0], solution.cost


def compute_speed(positions):
    """Return the mean horizontal velocity, from positions that are one period apart."""
    duration = CONTROL_PERIOD * (len(positions) - 1)
    return (positions[-1] - positions[0])[:, 0].mean() / duration


def plot_gaits(untrained_positions, trained_positions):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(2, sharex=True, sharey=True)
    gaits = {"Before": untrained_positions, "After": trained_positions}
    for axes, (title, positions) in zip(panels, gaits.items(), strict=True):
        for i, frame in enumerate(positions[::2]):
            x, y = frame[SPRINGS].permute(2, 1, 0)  # Each has the shape (2 ends, springs).
            axes.plot(x, y, "o-", color=f"C{i}", markersize=4, linewidth=1)
        axes.axhline(0, color="k")
        axes.set(aspect="equal", title=f"{title} training, at every second period")
    return figure


def main():
    arguments = initialize_example(__doc__, "robot", iterations=100)
    robot = Robot()
    with torch.no_grad():
        untrained_positions, _ = robot(TEST_PERIOD_COUNT)

    optimizer = torch.optim.Adam(robot.parameters(), lr=0.05)
    progress = trange(arguments.iterations, desc="Training")
    for _ in progress:
        optimizer.zero_grad()
        positions, effort = robot(TRAIN_PERIOD_COUNT)
        speed = compute_speed(positions)
        loss = EFFORT_WEIGHT * effort - speed
        loss.backward()
        nn.utils.clip_grad_norm_(robot.parameters(), max_norm=1.0)
        optimizer.step()
        progress.set_postfix(speed=f"{speed.item():.3g}", refresh=False)

    with torch.no_grad():
        trained_positions, _ = robot(TEST_PERIOD_COUNT)
    print(
        "Speed over twice the time of training: "
        f"from {compute_speed(untrained_positions):.2f} to {compute_speed(trained_positions):.2f}"
    )
    save_figure(plot_gaits(untrained_positions, trained_positions), arguments.plot)


if __name__ == "__main__":
    main()
