"""Classify shoulder exercises from a smartwatch's motion sensors, with a neural CDE.

The package seglearn ships the recordings and their labels (`pip install seglearn`). They are from
Burns, Leung, Hardisty, Whyne, Henry and McLachlin, "Shoulder Physiotherapy Exercise Recognition:
Machine Learning the Inertial Signals from a Smartwatch" (2018). The script deletes a fraction of
the measurements at random, and tests on subjects that it has not trained on.
"""

from importlib.metadata import distribution

import numpy as np
import torch
from common import initialize_example, save_figure
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import pnode

RECORDING_RATE = 50  # In Hz.
AVERAGED_SAMPLE_COUNT = 8  # This many consecutive measurements make one sample of a window.
WINDOW_LENGTH = 24
TIMES = torch.arange(WINDOW_LENGTH) * (AVERAGED_SAMPLE_COUNT / RECORDING_RATE)
TEST_SUBJECT_COUNT = 3
HIDDEN_SIZE = 24


def load_windows():
    """Return windows of shape (time, window, sensor), their labels and subjects, and the names."""
    path = distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy")
    data = np.load(path, allow_pickle=True).item()
    windows = []
    for recording in data["X"]:
        groups = torch.tensor(recording).unfold(0, AVERAGED_SAMPLE_COUNT, AVERAGED_SAMPLE_COUNT)
        windows.append(groups.mean(-1).float().unfold(0, WINDOW_LENGTH, WINDOW_LENGTH // 4))
    counts = torch.tensor([len(group) for group in windows])
    labels, subjects = (
        torch.tensor(data[key]).long().repeat_interleave(counts) for key in ("y", "subject")
    )
    return torch.cat(windows).permute(2, 0, 1), labels, subjects, data["X_labels"], data["y_labels"]


class VectorField(nn.Module):
    """The matrix that maps an increment of the control to one of the hidden state."""

    def __init__(self, channel_count):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(HIDDEN_SIZE, 48), nn.ReLU(), nn.Linear(48, HIDDEN_SIZE * channel_count)
        )

    def forward(self, t, z):
        return self.net(z).tanh().unflatten(-1, (HIDDEN_SIZE, -1))


class Classifier(nn.Module):
    """A CDE whose control is time and the sensors, and whose mean state gives the logits."""

    def __init__(self, sensor_count, class_count):
        super().__init__()
        self.initial_layer = nn.Linear(1 + sensor_count, HIDDEN_SIZE)
        self.field = VectorField(1 + sensor_count)
        self.readout = nn.Linear(HIDDEN_SIZE, class_count)

    def forward(self, windows):
        time_channel = TIMES[:, None, None].expand(-1, windows.shape[1], 1)
        control = pnode.Signal(TIMES, torch.cat([time_channel, windows], -1))  # NaN is missing.
        z0 = self.initial_layer(control(TIMES[0]))
        zs = pnode.solve(pnode.CDE(self.field, control), z0, TIMES, method="midpoint").ys
        return self.readout(zs.relu().mean(0))


def train_model(model, windows, labels, iteration_count, batch_size):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iteration_count)
    progress = trange(iteration_count, desc="Training")
    for _ in progress:
        indices = torch.randint(len(labels), (batch_size,))
        loss = nn.functional.cross_entropy(model(windows[:, indices]), labels[indices])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def plot_results(window, sensor_names, labels, predictions, class_names):
    figure = Figure(figsize=(10, 4), layout="constrained")
    window_axes, confusion_axes = figure.subplots(1, 2, width_ratios=[3, 2])
    interpolant = pnode.Signal(TIMES, window)(TIMES)
    for index, name in enumerate(sensor_names):
        window_axes.plot(TIMES, interpolant[:, index], color=f"C{index}", label=name, linewidth=1)
        window_axes.plot(TIMES, window[:, index], ".", color=f"C{index}")
    window_axes.set(title="One control, with its observed samples", xlabel="t (s)")
    window_axes.margins(y=0.12)
    window_axes.legend(loc="lower center", ncols=len(sensor_names), fontsize="small", frameon=False)

    class_count = len(class_names)
    counts = (labels * class_count + predictions).bincount(minlength=class_count**2)
    counts = counts.view(class_count, class_count)
    confusion_axes.imshow(counts, cmap="Blues")
    for (row, column), count in np.ndenumerate(counts.numpy()):
        color = "w" if count > counts.max() / 2 else "k"
        confusion_axes.text(column, row, count, ha="center", va="center", color=color, size=8)
    confusion_axes.set_xticks(range(class_count), class_names)
    confusion_axes.set_yticks(range(class_count), class_names)
    confusion_axes.set(title="Windows of the test subjects", xlabel="predicted", ylabel="exercise")
    return figure


def main():
    arguments = initialize_example(
        __doc__, "smartwatch", iterations=400, batch_size=64, missing_fraction=0.3
    )
    windows, labels, subjects, sensor_names, class_names = load_windows()
    is_test = torch.isin(subjects, subjects.unique()[-TEST_SUBJECT_COUNT:])
    training_windows = windows[:, ~is_test]
    windows = (windows - training_windows.mean((0, 1))) / (2 * training_windows.std((0, 1)))
    windows[torch.rand_like(windows) < arguments.missing_fraction] = torch.nan

    model = Classifier(len(sensor_names), len(class_names))
    train_model(
        model, windows[:, ~is_test], labels[~is_test], arguments.iterations, arguments.batch_size
    )
    with torch.no_grad():
        predictions = model(windows[:, is_test]).argmax(-1)
    accuracy = (predictions == labels[is_test]).float().mean()
    print(
        f"Accuracy: {accuracy:.1%} on {len(predictions)} windows of {TEST_SUBJECT_COUNT} unseen "
        f"subjects, with {len(class_names)} classes."
    )
    window = windows[:, is_test][:, 0]
    figure = plot_results(window, sensor_names, labels[is_test], predictions, class_names)
    save_figure(figure, arguments.plot)


if __name__ == "__main__":
    main()
