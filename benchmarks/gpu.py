"""Time a training step of pnode and of torchdiffeq on a GPU, in float32."""

import argparse
import re
from functools import partial

import derivative_cases
import kernel_cases
import report
import small_cases
import torch
from case import OPTIONAL_SOLVERS, TORCH_COMPILE, Case
from compare import compare_solvers
from models import NormalizingFlow, Stencil, make_conv_block, make_mlp
from workloads import OdeWorkload

# These cases are shared with the CPU benchmark. On a GPU, kernel launches dominate their time.
SHARED_CASE_PATTERN = (
    r"^MLP (2|64)-|^Conv block, large|^Flow in|^Events|^(Penalty|Forward mode), MLP 64.*rk4"
)
SHARED_CASES = [
    case
    for case in small_cases.CASES + kernel_cases.CASES + derivative_cases.CASES
    if re.search(SHARED_CASE_PATTERN, case.name)
]

# These models are large enough to saturate a GPU. Each is a pair (make_rhs, state_shape).
MLP = (partial(make_mlp, 1024, 4096, 4096, 1024), (2048, 1024))
CONV_BLOCK = (partial(make_conv_block, 128), (128, 128, 32, 32))
FLOW = (partial(NormalizingFlow, 8192, 256, 2048, 2048, 256), [(8192, 256), (8192,)])
STENCIL = (Stencil, (4096, 4096))
CASES = [
    *SHARED_CASES,
    Case("Conv block, large, dopri5", OdeWorkload(*kernel_cases.LARGE_BLOCK, tolerance=1e-3)),
    Case("Stencil, 1,000 by 1,000, rk4", OdeWorkload(Stencil, (1000, 1000), step_count=4)),
    Case("MLP 1024-4096-4096-1024, rk4", OdeWorkload(*MLP, step_count=4)),
    Case("MLP 1024-4096-4096-1024, dopri5", OdeWorkload(*MLP, tolerance=1e-5)),
    Case("Conv block, 128 channels, rk4", OdeWorkload(*CONV_BLOCK, step_count=4)),
    Case("Conv block, 128 channels, dopri5", OdeWorkload(*CONV_BLOCK, tolerance=1e-3)),
    Case("Flow in 256-D, rk4", OdeWorkload(*FLOW, step_count=2)),
    Case("Stencil, 4,096 by 4,096, rk4", OdeWorkload(*STENCIL, step_count=4)),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="regular expression that selects cases by name")
    parser.add_argument(
        "--without",
        nargs="*",
        default=["adjoint", TORCH_COMPILE, "torchode"],
        help="skip solvers whose label contains one of these",
    )
    parser.add_argument("--seconds", type=float, default=2.5, help="timing duration for each case")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. See docs/gpus.md.")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")

    rows = {}
    for case in CASES:
        if re.search(arguments.only, case.name):
            print(f"\n{case.name}", flush=True)
            rows[case.name] = compare_solvers(
                case,
                torch.float32,
                arguments.seconds,
                extra_solvers=OPTIONAL_SOLVERS,
                excluded_solvers=arguments.without,
                device="cuda",
            )
            print(report.format_details(rows[case.name]), flush=True)
    print(f"\n{report.format_family_table(rows)}")


if __name__ == "__main__":
    main()
