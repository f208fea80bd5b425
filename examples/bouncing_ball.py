"""Learn a ball's restitution, and the height of the floor, from the times of its bounces.

The floor height appears only in the event function, so its gradient comes from the event times.
"""

import math

import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure
from torch import nn

import pnode

TRUE_PARAMETERS = {"restitution": 0.8, "floor": 0.5}
BOUNCE_COUNT = 6
INITIAL_HEIGHT = 5.0
GRAVITY = 9.81
DRAG_COEFFICIENT = 0.05
NOISE_STD = 0.003  # Of the observed bounce times.
PLOT_POINT_COUNT = 400


def compute_flight_rhs(t, y):
    """Return dy/dt for y = (height, velocity, bounce count), under gravity and quadratic drag."""
    return torch.stack([y[1], -GRAVITY - DRAG_COEFFICIENT * y[1] * y[1].abs(), 0 * y[2]])


def detect_final_apex(t, y):
    """Return a value that reaches zero at the top of the flight after the last bounce."""
    return torch.where(y[2] < BOUNCE_COUNT, 1.0, y[1])


class BouncingBall(nn.Module):
    """A ball with a learned restitution in (0, 1), and a learned floor below its initial height."""

    def __init__(self, restitution, floor):
        super().__init__()
        self.restitution_logit = nn.Parameter(torch.tensor(restitution).logit())
        self.log_drop_height = nn.Parameter(torch.tensor(INITIAL_HEIGHT - floor).log())

    def compute_physical_parameters(self):
        """Return the restitution and the floor height."""
        return self.restitution_logit.sigmoid(), INITIAL_HEIGHT - self.log_drop_height.exp()

    def forward(self, **settings):
        """Return the solution from the release to the top of the flight after the last bounce."""
        restitution, floor = self.compute_physical_parameters()
        bounce = pnode.Event(
            lambda t, y: y[0] - floor,
            direction=-1,
            reset=lambda t, y: torch.stack([y[0], -restitution * y[1], y[2] + 1]),
        )
        y0 = torch.tensor([INITIAL_HEIGHT, 0.0, 0.0])
        events = [bounce, detect_final_apex]
        return pnode.solve(compute_flight_rhs, y0, [0, math.inf], event=events, **settings)


def compute_bounce_times(ball):
    return ball().event_times[:-1]


@torch.no_grad()
def sample_trajectory(ball):
    """Return the times and the heights of the ball on a fine grid, for plotting."""
    solution = ball(dense_output=True)
    times = torch.linspace(0, solution.event_t, PLOT_POINT_COUNT)
    return times, solution.evaluate(times)[:, 0]


def plot_trajectories(initial_trajectory, learned_trajectory, true_trajectory, observed_times):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*initial_trajectory, color="silver", label="first guess")
    axes.plot(*learned_trajectory, label="learned")
    axes.plot(*true_trajectory, "k:", label="true")
    axes.plot(observed_times, 0 * observed_times, "r^", label="the data: times of bounces")
    axes.set(xlabel="t", ylabel="height")
    axes.legend()
    return figure


def main():
    arguments = initialize_example(__doc__, "bouncing_ball", iterations=30)
    torch.set_default_dtype(torch.float64)
    true_ball = BouncingBall(**TRUE_PARAMETERS)
    ball = BouncingBall(restitution=0.55, floor=2.0)
    true_times = compute_bounce_times(true_ball).detach()
    observed_times = true_times + NOISE_STD * torch.randn(BOUNCE_COUNT)
    initial_trajectory = sample_trajectory(ball)

    def compute_loss():
        return (compute_bounce_times(ball) - observed_times).square().mean()

    minimize_with_lbfgs(compute_loss, ball.parameters(), arguments.iterations)
    for name, learned in zip(TRUE_PARAMETERS, ball.compute_physical_parameters(), strict=True):
        print(f"{name}: learned {learned:.4g}, true {TRUE_PARAMETERS[name]}")
    figure = plot_trajectories(
        initial_trajectory, sample_trajectory(ball), sample_trajectory(true_ball), observed_times
    )
    save_figure(figure, arguments.plot)


if __name__ == "__main__":
    main()
