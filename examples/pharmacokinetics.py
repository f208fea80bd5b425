"""Fit a pharmacokinetic model to many subjects, each with its own doses and sampling times.

A drug passes from the gut into the blood, and is cleared from there. All subjects are one batched
solve, in which each later dose is an event that adds to the amount in the gut.

    python examples/pharmacokinetics.py --subjects 256
"""

from typing import NamedTuple

import torch
from common import initialize_example, minimize_with_lbfgs, save_figure
from matplotlib.figure import Figure

import pnode

PARAMETER_NAMES = ["absorption rate (1/h)", "clearance (L/h)", "volume (L)"]
TRUE_PARAMETERS = [1.2, 4.0, 30.0]  # The geometric means of the population.
INITIAL_PARAMETERS = [0.6, 2.0, 50.0]
SUBJECT_DEVIATION = 0.25  # The standard deviation of a log parameter between subjects.
NOISE_DEVIATION = 0.08  # That of a measured log concentration.
DOSE_COUNT = 3
SAMPLE_COUNT = 10
END_TIME = 36.0  # In hours after the first dose.
PLOTTED_SUBJECTS = 4


class Study(NamedTuple):
    """The design of a study, with one row for each subject. Each row of times starts at zero."""

    doses: torch.Tensor
    dose_times: torch.Tensor
    times: torch.Tensor


def design_study(subject_count):
    doses = 100.0 * torch.randint(1, 5, (subject_count,))
    dose_times = (8 + 4 * torch.rand(subject_count, 1)) * torch.arange(DOSE_COUNT)
    # Two early samples measure the absorption.
    early_times = 0.25 + 1.5 * torch.rand(subject_count, 2)
    late_times = 2 + (END_TIME - 2) * torch.rand(subject_count, SAMPLE_COUNT - 2)
    times = torch.cat([torch.zeros(subject_count, 1), early_times, late_times], dim=1)
    return Study(doses, dose_times, times.sort(dim=1).values)


def predict_concentrations(log_parameters, study, times):
    """Return the concentration in the blood, in mg/L, with the shape `(time, subject)`."""
    absorption_rate, clearance, volume = log_parameters.exp().unbind(dim=1)
    elimination_rate = clearance / volume

    def rhs(t, y):
        gut, blood = y
        absorbed = absorption_rate * gut
        return -absorbed, absorbed - elimination_rate * blood

    def give_dose(t, y):
        gut, blood = y
        return gut + study.doses, blood

    dosing = pnode.Event(lambda t, y: t[:, None] - study.dose_times[:, 1:], reset=give_dose)
    y0 = study.doses, torch.zeros_like(study.doses)
    # Each subject's gradient vanishes as the fit converges, so bounding its relative error would
    # subdivide the steps in most iterations. The optimizer does not need that accuracy.
    solution = pnode.solve(
        rhs, y0, times, batched=True, event=dosing, rtol=1e-4, atol=1e-3, refine=False
    )
    return solution.ys[1] / volume


def simulate_measurements(log_parameters, study):
    """Return noisy log concentrations after time zero, from the model's closed-form solution."""
    absorption_rate, clearance, volume = log_parameters.exp().T[..., None]
    elimination_rate = clearance / volume
    elapsed = (study.times.T[1:, :, None] - study.dose_times).clamp(min=0)
    responses = (-elimination_rate * elapsed).exp() - (-absorption_rate * elapsed).exp()
    scale = study.doses[:, None] / volume * absorption_rate / (absorption_rate - elimination_rate)
    log_concentrations = (scale * responses).sum(dim=2).log()
    return log_concentrations + NOISE_DEVIATION * torch.randn_like(log_concentrations)


def fit_subjects(study, measurements, max_evaluations):
    """Return the log parameters that maximize the joint posterior of all subjects."""
    log_parameters = torch.tensor(INITIAL_PARAMETERS).log().repeat(len(study.doses), 1)
    log_parameters.requires_grad_()

    def compute_loss():
        predictions = predict_concentrations(log_parameters, study, study.times)[1:]
        residuals = (predictions.clamp(min=1e-3).log() - measurements) / NOISE_DEVIATION
        deviations = (log_parameters - log_parameters.mean(dim=0)) / SUBJECT_DEVIATION
        return (residuals.square().sum() + deviations.square().sum()) / residuals.numel()

    minimize_with_lbfgs(compute_loss, [log_parameters], max_evaluations)
    return log_parameters.detach()


def plot_fit(study, measurements, log_parameters, true_log_parameters):
    figure = Figure(figsize=(10, 4), layout="constrained")
    curve_axes, clearance_axes = figure.subplots(1, 2, width_ratios=[2, 1])
    times = torch.linspace(0, END_TIME, 361)
    curves = predict_concentrations(log_parameters, study, times)
    for subject in range(min(PLOTTED_SUBJECTS, len(study.doses))):
        color = f"C{subject}"
        curve_axes.plot(times, curves[:, subject], c=color, label=f"{study.doses[subject]:.0f} mg")
        curve_axes.plot(study.times[subject, 1:], measurements[:, subject].exp(), "o", c=color)
    curve_axes.set(xlabel="time (h)", ylabel="concentration (mg/L)", ylim=0)
    curve_axes.set_title("Measurements and fitted curves of some subjects")
    curve_axes.legend(title="dose", frameon=False)
    clearance_axes.plot(true_log_parameters[:, 1].exp(), log_parameters[:, 1].exp(), ".")
    clearance_axes.axline((TRUE_PARAMETERS[1],) * 2, slope=1, color="0.6", linewidth=1)
    clearance_axes.set(xlabel="true", ylabel="fitted", title="Clearance of each subject (L/h)")
    return figure


def main():
    arguments = initialize_example(__doc__, "pharmacokinetics", subjects=64, iterations=30)
    torch.set_default_dtype(torch.float64)
    study = design_study(arguments.subjects)
    deviations = SUBJECT_DEVIATION * torch.randn(arguments.subjects, len(TRUE_PARAMETERS))
    true_log_parameters = torch.tensor(TRUE_PARAMETERS).log() + deviations
    measurements = simulate_measurements(true_log_parameters, study)

    log_parameters = fit_subjects(study, measurements, arguments.iterations)
    means = [x.mean(dim=0).exp().tolist() for x in (log_parameters, true_log_parameters)]
    for name, learned, true in zip(PARAMETER_NAMES, *means, strict=True):
        print(f"Geometric mean of the {name}: learned {learned:.3f}, true {true:.3f}")
    errors = (log_parameters - true_log_parameters)[:, 1].expm1().abs()
    print(f"Median error of a subject's clearance: {errors.median():.1%}")
    save_figure(plot_fit(study, measurements, log_parameters, true_log_parameters), arguments.plot)


if __name__ == "__main__":
    main()
