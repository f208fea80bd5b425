"""Fit a DAE: find the parameters of a rectifier's capacitor and diode from two noisy voltages.

A source drives a resistor, a diode, and a capacitor with a load. The capacitor's voltage is a
differential variable. The diode's voltage is algebraic: the currents through the resistor and the
diode must be equal. The units are V, mA, ms, kilohms and microfarads.

    python examples/rectifier.py -snes_linesearch_type bt
"""

import math

import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure

import pnode

SERIES_RESISTANCE = 0.2
LOAD_RESISTANCE = 2.0
PARAMETER_NAMES = ["capacitance", "knee voltage", "thermal voltage"]
TRUE_PARAMETERS = [1.0, 0.6, 0.05]
INITIAL_PARAMETERS = [0.3, 0.3, 0.15]
NOISE_STD = 0.01


def solve_voltages(log_parameters, t):
    """Return the voltages of the capacitor and the diode, as the columns of a (len(t), 2) tensor.

    The capacitor is initially discharged.
    """
    capacitance, knee_voltage, thermal_voltage = log_parameters.exp()

    def compute_diode_current(diode_voltage):
        saturation_current = torch.exp(-knee_voltage / thermal_voltage)
        return saturation_current * torch.expm1(diode_voltage / thermal_voltage)

    def compute_charging_rate(t, capacitor_voltage, diode_voltage):
        diode_current = compute_diode_current(diode_voltage)
        return (diode_current - capacitor_voltage / LOAD_RESISTANCE) / capacitance

    def compute_current_residual(t, capacitor_voltage, diode_voltage):
        source_voltage = 2 * torch.cos(2 * math.pi * t)
        resistor_current = (source_voltage - diode_voltage - capacitor_voltage) / SERIES_RESISTANCE
        return resistor_current - compute_diode_current(diode_voltage)

    # The diode's initial voltage is only a guess. The solver makes it satisfy the constraint.
    y0 = (torch.tensor(0.0), torch.tensor(0.7))
    equation = pnode.DAE(compute_charging_rate, compute_current_residual)
    solution = pnode.solve(equation, y0, t, rtol=1e-4, atol=1e-5, compile=True)
    return torch.stack(solution.ys, 1)


def plot_voltages(t, observations, plot_times, initial_voltages, fitted_voltages):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = ["Capacitor (dynamic)", "Diode (algebraic)"]
    for i, axes in enumerate(figure.subplots(1, 2)):
        axes.plot(t, observations[:, i], "k.", label="data")
        axes.plot(plot_times, initial_voltages[:, i], ":", color="0.5", label="first guess")
        axes.plot(plot_times, fitted_voltages[:, i], label="fitted")
        axes.set(xlabel="ms", ylabel="V", title=titles[i])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main():
    arguments = initialize_example(__doc__, "rectifier", iterations=30)
    torch.set_default_dtype(torch.float64)
    t = torch.linspace(0, 2, 41)
    plot_times = torch.linspace(0, 2, 201)
    true_voltages = solve_voltages(torch.tensor(TRUE_PARAMETERS).log(), t)
    observations = true_voltages + NOISE_STD * torch.randn(len(t), 2)

    # Optimizing the logarithms keeps the parameters positive.
    log_parameters = torch.tensor(INITIAL_PARAMETERS).log()
    initial_voltages = solve_voltages(log_parameters, plot_times)
    log_parameters.requires_grad_()

    def compute_loss():
        return (solve_voltages(log_parameters, t) - observations).square().mean()

    minimize_with_lbfgs(compute_loss, [log_parameters], arguments.iterations)
    learned_values = log_parameters.exp()
    for name, learned, true in zip(PARAMETER_NAMES, learned_values, TRUE_PARAMETERS, strict=True):
        print(f"{name:16} learned {learned:6.3g}, true {true:g}")
    fitted_voltages = solve_voltages(log_parameters.detach(), plot_times)
    figure = plot_voltages(t, observations, plot_times, initial_voltages, fitted_voltages)
    save_figure(figure, arguments.plot)


if __name__ == "__main__":
    main()
