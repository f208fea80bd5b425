"""Train the phases and delays of a network of optical amplifiers to act as a flip-flop.

The gain of each semiconductor amplifier follows its carrier density, which is a differential
variable. Its output light is an algebraic function of its delayed inputs, so the network is a
delayed DAE. A pulse at one corner of the 4 by 4 grid should switch the output on, and a pulse at
another corner should switch it off. Time is in units of the carrier lifetime.

This is inspired by Hermans et al., "Automated design of complex dynamic systems" (2014), whose
exact model we do not have.
"""

import math

import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

GRID_SIZE = 4
NODE_COUNT = GRID_SIZE**2
SET_NODE = 0
RESET_NODE = GRID_SIZE - 1
OUTPUT_NODE = GRID_SIZE + 1
PUMP_GAIN = 1.5  # The steady-state log gain of an amplifier without input light.
LINEWIDTH_ENHANCEMENT = 3.0  # Couples the phase of the light to the gain.

# The input is a sequence of time slots. Each has a set pulse, a reset pulse or no pulse.
SLOT_DURATION = 10
PULSE_OFFSET = 4.0  # From the start of a slot to the center of its pulse.
PULSE_WIDTH = 1.2
NO_PULSE = 2  # The pulse types 0 and 1 are set and reset.
# The output may be in transition from this long before a pulse until this long after it.
TRANSITION_LEAD = 2
TRANSITION_LAG = 4
BATCH_SIZE = 24

# There is a link in each direction between adjacent nodes.
NODE_COORDINATES = [divmod(node, GRID_SIZE) for node in range(NODE_COUNT)]
LINKS = [
    (target, source)
    for target in range(NODE_COUNT)
    for source in range(NODE_COUNT)
    if math.dist(NODE_COORDINATES[target], NODE_COORDINATES[source]) == 1
]
LINK_TARGETS, LINK_SOURCES = torch.tensor(LINKS).T


class AmplifierNetwork(nn.Module):
    """A grid of amplifiers with learned link delays, phases, and an affine detector."""

    def __init__(self):
        super().__init__()
        self.delays = pnode.Bounded(0.6 + 0.6 * torch.rand(len(LINKS)), low=0.5, high=2.0)
        self.link_phases = nn.Parameter(2 * math.pi * torch.rand(len(LINKS)))
        self.bias_phases = nn.Parameter(2 * math.pi * torch.rand(NODE_COUNT))
        self.pulse_phases = nn.Parameter(2 * math.pi * torch.rand(2))
        self.detector = nn.Parameter(torch.tensor([1.0, 0.0]))  # Scale and offset.

    def forward(self, pulses, t):
        """Return the detector output at the times `t`. `pulses` has shape (slots, batch, 2)."""
        link_to_target = nn.functional.one_hot(LINK_TARGETS)
        link_weights = 0.3 * (1j * self.link_phases).exp()[:, None] * link_to_target
        bias = 0.3 * (1j * self.bias_phases).exp()
        port_to_node = torch.eye(NODE_COUNT)[[SET_NODE, RESET_NODE]]
        port_weights = (1j * self.pulse_phases).exp()[:, None] * port_to_node
        pulse_times = compute_pulse_times(len(pulses))

        def compute_input_light(t, z):
            """Return the complex field entering each node. `z` has the delayed field per link."""
            envelopes = (-(((t - pulse_times) / PULSE_WIDTH) ** 2)).exp()
            port_amplitudes = torch.einsum("s,sbp->bp", envelopes, pulses)
            # The external light ramps up from zero, so that no discontinuity at t = 0 propagates
            # through the feedback loops.
            return z.T @ link_weights + t.tanh() ** 2 * (
                bias + 1.5 * port_amplitudes.cfloat() @ port_weights
            )

        def compute_gain_derivative(t, gain, z):
            light = compute_input_light(t, z)
            return PUMP_GAIN - gain - (light * light.conj()).real * gain.expm1()

        def compute_output_light(t, gain, z):
            return compute_input_light(t, z) * (gain * (1 - 1j * LINEWIDTH_ENHANCEMENT) / 2).exp()

        initial_gain = torch.full((pulses.shape[1], NODE_COUNT), PUMP_GAIN)
        light_history = 0j * initial_gain
        equation = pnode.DDAE(
            compute_gain_derivative, compute_output_light, self.delays, light_history, LINK_SOURCES
        )
        _, light = pnode.odeint(
            equation, initial_gain, t, method="heun2", step_size=0.25, compile=True
        )
        return self.detector[0] * light[..., OUTPUT_NODE].abs().square() + self.detector[1]


def compute_pulse_times(slot_count):
    return SLOT_DURATION * torch.arange(slot_count) + PULSE_OFFSET


def sample_pulse_sequences(slot_count):
    """Sample a batch of random pulse sequences, and compute an ideal flip-flop's response.

    Returns:
        pulses: Indicators of the set and reset pulses, of shape (slots, batch, 2).
        t: The output times.
        targets: The expected output, 0 or 1, of shape (times, batch).
        is_settled: A mask of that shape, false during transitions and before the first pulse.
    """
    pulse_types = torch.randint(3, (slot_count, BATCH_SIZE))
    pulse_types[0] = torch.arange(BATCH_SIZE) % 2  # The first pulse defines the initial state.
    pulses = nn.functional.one_hot(pulse_types, 3)[..., :NO_PULSE].float()
    states = [1.0 - pulse_types[0]]
    for pulse_type in pulse_types[1:]:
        states.append(torch.where(pulse_type == NO_PULSE, states[-1], 1.0 - pulse_type))

    t = torch.arange(0, SLOT_DURATION * slot_count + 3, 0.5)
    slot_indices = ((t - PULSE_OFFSET) // SLOT_DURATION).long().clamp(min=0)
    targets = torch.stack(states)[slot_indices]

    time_since_pulse = t[:, None] - compute_pulse_times(slot_count)
    is_near_pulse = (time_since_pulse > -TRANSITION_LEAD) & (time_since_pulse < TRANSITION_LAG)
    transition_count = is_near_pulse.float() @ (pulse_types != NO_PULSE).float()
    is_settled = (transition_count == 0) & (t > PULSE_OFFSET)[:, None]
    return pulses, t, targets, is_settled


def plot_responses(pulses, t, targets, outputs):
    """Plot the pulses, the target and the detector's output for the first two sequences."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    for sequence, axes in enumerate(figure.subplots(2, sharex=True)):
        axes.plot(t, targets[:, sequence], "k:", label="target")
        axes.plot(t, outputs[:, sequence], label="detector")
        for port, (name, marker) in enumerate([("set", "g^"), ("reset", "rv")]):
            times = compute_pulse_times(len(pulses))[pulses[:, sequence, port].bool()]
            axes.plot(times, torch.full_like(times, -0.4), marker, label=name)
        axes.set(ylim=(-0.6, 1.8), ylabel="output")
    axes.set(xlabel="t")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def train_network(network, iteration_count):
    """Train on sequences whose length grows from two slots to four."""
    optimizer = torch.optim.Adam(network.parameters(), lr=0.06)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, iteration_count, eta_min=0.005
    )
    progress = trange(iteration_count, desc="Training")
    for iteration in progress:
        slot_count = 2 + 3 * iteration // iteration_count
        pulses, t, targets, is_settled = sample_pulse_sequences(slot_count)
        optimizer.zero_grad()
        loss = (network(pulses, t) - targets)[is_settled].square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), max_norm=0.5)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.3g}", refresh=False)


def main():
    arguments = initialize_example(__doc__, "flip_flop", iterations=200)
    network = AmplifierNetwork()
    train_network(network, arguments.iterations)
    with torch.no_grad():
        pulses, t, targets, is_settled = sample_pulse_sequences(slot_count=20)
        outputs = network(pulses, t)
        accuracy = ((outputs > 0.5) == targets)[is_settled].float().mean()
        print(
            f"On new sequences, five times as long, the output is right {accuracy:.1%} of the time"
        )
        save_figure(plot_responses(pulses, t, targets, outputs), arguments.plot)


if __name__ == "__main__":
    main()
