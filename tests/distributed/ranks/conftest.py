"""Tests that run inside an MPI job, which test_mpiexec.py launches.

Every test passes on any number of ranks from 1 to 4, and the suite runs all of them on 2. The jobs
on 1, 3 and 4 ranks run only the cases that have the marker `extra_job` with that `rank_count`.
To run them all on 3 ranks, use `mpiexec -n 3 python -m pytest tests/distributed/ranks`.
"""


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "extra_job(rank_count): also runs in the job with that number of ranks"
    )
