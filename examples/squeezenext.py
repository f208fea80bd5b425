"""Classify images with a SqueezeNext that has ODE blocks, and compare three gradient methods.

This is Table 1 of the PNODE paper's supplement. The default is a reduced run on Fashion-MNIST:

    python examples/squeezenext.py --gradients pnode --methods rk4 --runs 1 -ts_rk_type 4
    mpiexec -n 16 python examples/squeezenext.py --preset paper --data-directory cifar-10-batches-py
"""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from common import initialize_example, save_figure
from gradients import ODEINT_BY_GRADIENT
from images import CLASS_COUNT, LOADERS
from matplotlib.figure import Figure
from parallel import (
    COMM,
    IS_ROOT_RANK,
    compute_global_mean,
    compute_mean_score,
    get_local_shard,
    iterate_batch_indices,
)
from torch import nn
from tqdm import trange

from pnode.distributed import replicate

PRESETS = {
    "reduced": {
        "dataset": "fashion-mnist",
        "data_directory": Path("/usr/share/datasets/fashion-mnist"),
        "iterations": 1500,
        "batch": 64,
        "width": 16,  # The number of channels in the first stage.
        "stride": 2,  # The stride of the first convolution.
        "shift": 0,  # The largest random translation of a training image, in pixels.
    },
    "paper": {
        "dataset": "cifar10",
        "data_directory": Path("data"),
        "iterations": 200 * (50_000 // 256),  # 200 epochs.
        "batch": 256,
        "width": 32,
        "stride": 1,
        "shift": 4,
    },
}
STAGE_COUNT = 4
RECALIBRATION_BATCH_COUNT = 30  # For recomputing the batch normalization statistics.
MAX_PLOTTED_POINTS = 30


def make_conv_unit(in_channels, out_channels, kernel_size=(1, 1), stride=1):
    """Return a convolution followed by batch normalization and ReLU."""
    padding = [size // 2 for size in kernel_size]
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def make_bottleneck(in_channels, hidden_channels, out_channels, stride=1):
    """Return SqueezeNext's block: two squeezes, a separable 3 by 3 convolution, an expansion."""
    return nn.Sequential(
        make_conv_unit(in_channels, hidden_channels, stride=stride),
        make_conv_unit(hidden_channels, hidden_channels // 2),
        make_conv_unit(hidden_channels // 2, hidden_channels, kernel_size=(1, 3)),
        make_conv_unit(hidden_channels, hidden_channels, kernel_size=(3, 1)),
        make_conv_unit(hidden_channels, out_channels),
    )


class TransitionBlock(nn.Module):
    """A residual block that changes the shape of its input, which an ODE block cannot do."""

    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.branch = make_bottleneck(in_channels, out_channels // 2, out_channels, stride)
        self.shortcut = make_conv_unit(in_channels, out_channels, stride=stride)

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class VectorField(nn.Module):
    """A bottleneck block as an autonomous right-hand side."""

    def __init__(self, channels):
        super().__init__()
        self.net = make_bottleneck(channels, channels // 2, channels)

    def forward(self, t, y):
        return self.net(y)


class ODEBlock(nn.Module):
    """One step of `method` from t = 0 to 1. With Euler's method it is a residual block."""

    def __init__(self, channels, odeint, method):
        super().__init__()
        self.vector_field = VectorField(channels)
        self.odeint = odeint
        self.method = method

    def forward(self, x):
        return self.odeint(self.vector_field, x, x.new_tensor([0, 1]), method=self.method)[-1]


def build_network(image_channels, width, stride, odeint, method):
    """Return the classifier.

    The first stage has `width` channels. Each later stage doubles the channels and halves the
    resolution. `stride` applies to the first convolution.
    """
    in_channels = 2 * width
    layers = [make_conv_unit(image_channels, in_channels, kernel_size=(3, 3), stride=stride)]
    for stage in range(STAGE_COUNT):
        out_channels = width * 2**stage
        layers.append(TransitionBlock(in_channels, out_channels, stride=1 if stage == 0 else 2))
        layers.append(ODEBlock(out_channels, odeint, method))
        in_channels = out_channels
    return nn.Sequential(
        *layers,
        make_conv_unit(in_channels, 4 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, CLASS_COUNT),
    )


def normalize_images(images):
    """Map uint8 pixels to [-2, 2), in the channels-last memory format."""
    return (images / 64 - 2).contiguous(memory_format=torch.channels_last)


def augment_images(images, max_shift):
    """Translate each image by up to `max_shift` pixels per axis, and mirror half of the images."""
    image_count, _, height, width = images.shape
    padded = nn.functional.pad(images, [max_shift] * 4)
    all_crops = padded.unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(2 * max_shift + 1, (2, image_count))
    translated = all_crops[torch.arange(image_count), :, row_offsets, column_offsets]
    is_mirrored = torch.rand(image_count, 1, 1, 1) < 0.5
    return torch.where(is_mirrored, translated.flip(3), translated)


def train_model(model, images, labels, arguments, run_name):
    """Train with SGD, and return the loss of every iteration."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    milestones = [3 * arguments.iterations // 4]
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
    losses = []
    progress = trange(arguments.iterations, desc=run_name, disable=not IS_ROOT_RANK)
    batches = iterate_batch_indices(len(images), arguments.batch)
    for _, batch_indices in zip(progress, batches, strict=False):
        batch = augment_images(images[batch_indices], arguments.shift)
        logits = model(normalize_images(get_local_shard(batch)))
        loss = nn.functional.cross_entropy(logits, get_local_shard(labels[batch_indices]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(compute_global_mean(loss))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def compute_accuracy(model, test_set, batch_size):
    """Return the fraction of `test_set` that is classified correctly. Collective."""
    # Each rank has different batch normalization statistics, so they are synchronized first.
    replicate(model.eval(), COMM, reduce="mean")

    def is_correct(images, labels):
        return model(normalize_images(images)).argmax(1) == labels

    return compute_mean_score(is_correct, batch_size, *test_set)


def run_experiment(method, gradient, seed, train_set, test_set, arguments):
    """Train and test one model.

    Returns:
        The loss of every iteration, and three metrics: the mean loss over the last tenth of
        training, the test accuracy, and the test accuracy with recomputed batch statistics.
    """
    torch.manual_seed(seed)
    images, labels = train_set
    batch_size = arguments.batch
    odeint = ODEINT_BY_GRADIENT[gradient]
    model = build_network(images.shape[1], arguments.width, arguments.stride, odeint, method)
    replicate(model.to(memory_format=torch.channels_last), COMM, reduce="mean")
    losses = train_model(model, images, labels, arguments, f"{method}, {gradient}, seed {seed}")
    final_loss = np.mean(losses[-len(losses) // 10 :])
    accuracy = compute_accuracy(model, test_set, batch_size)

    # The continuous adjoint also updates the batch normalization statistics with the states that it
    # reconstructs backward in time. Recomputing the statistics from forward passes separates that
    # effect from the error of its gradient.
    batches = images[: RECALIBRATION_BATCH_COUNT * batch_size].split(batch_size)
    torch.optim.swa_utils.update_bn(map(normalize_images, batches), model)
    recalibrated_accuracy = compute_accuracy(model, test_set, batch_size)
    return losses, [final_loss, accuracy, recalibrated_accuracy]


def print_metrics(method, gradient, metrics_by_seed):
    """Print the mean and the standard deviation over the seeds of `run_experiment`'s metrics."""
    loss, accuracy, recalibrated_accuracy = (
        f"{values.mean():.4f} +- {values.std():.4f}" for values in np.transpose(metrics_by_seed)
    )
    print(
        f"{method}, {gradient}: training loss {loss}, test accuracy {accuracy}, "
        f"with fresh statistics {recalibrated_accuracy}",
        flush=True,
    )


def plot_losses(loss_curves, methods):
    """Plot the training losses, averaged over bins of iterations, with one panel per method."""
    figure = Figure(figsize=(4.5 * len(methods), 3.5), layout="constrained")
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    for (method, gradient), losses in loss_curves.items():
        bins = np.array_split(np.arange(len(losses)), min(len(losses), MAX_PLOTTED_POINTS))
        bin_ends = [indices[-1] + 1 for indices in bins]
        bin_means = [losses[indices].mean() for indices in bins]
        axes = panels[methods.index(method)]
        axes.plot(bin_ends, bin_means, label=gradient)
        axes.set(title=method, xlabel="iteration", ylabel="training loss, mean of the runs")
        axes.legend(frameon=False)
    return figure


def main():
    arguments = initialize_example(
        __doc__,
        "squeezenext",
        presets=PRESETS,
        choices={
            "dataset": LOADERS,
            "gradients": ODEINT_BY_GRADIENT,
            "methods": ["euler", "midpoint", "rk4"],
        },
        runs=3,
        gradients=["pnode", "backprop", "continuous"],
        methods=["euler", "rk4"],
        **PRESETS["reduced"],
    )
    train_set, test_set = LOADERS[arguments.dataset](arguments.data_directory)
    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    loss_curves = {}
    for method, gradient in product(arguments.methods, arguments.gradients):
        results = [
            run_experiment(method, gradient, seed, train_set, test_set, arguments) for seed in seeds
        ]
        losses_by_seed, metrics_by_seed = zip(*results, strict=True)
        loss_curves[method, gradient] = np.mean(losses_by_seed, axis=0)
        if IS_ROOT_RANK:
            print_metrics(method, gradient, metrics_by_seed)
    if IS_ROOT_RANK:
        save_figure(plot_losses(loss_curves, arguments.methods), arguments.plot)


if __name__ == "__main__":
    main()
