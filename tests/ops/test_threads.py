"""The CPU threads: dealing out tasks, forks, and a busy machine."""

import multiprocessing
import os
import time

import numpy as np
import psutil
import pytest
import torch

from fasthp import HealpixGrid, fit_field
from fasthp.ops import threads


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_any_number_of_threads_gives_the_same_bits(two_threads):
    grid, (theta, phi), results = HealpixGrid(8), 3 * torch.rand(2, 20_001), []
    for count in 1, 2, 5:
        torch.set_num_threads(count)
        values = grid(theta, phi)
        results.append((values, torch.autograd.grad(values, grid.table, values)[0]))
        assert torch.get_num_threads() == count
    assert all(torch.equal(*pair) for other in results[1:] for pair in zip(results[0], other, strict=True))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")  # other tests leave threads
def test_forked_workers_use_kernels_and_torchs_threads(two_threads):
    def work(*_):
        field = fit_field(np.sin(np.arange(3072, dtype="f4") / 50), nest=True, device="cpu")
        return field.sample(lon=torch.arange(50_000.0), lat=2.0)

    def check():
        assert torch.get_num_threads() == 2 and torch.equal(work(), expected)

    expected = work()
    worker = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    loader = torch.utils.data.DataLoader([0], collate_fn=work, num_workers=1, multiprocessing_context="fork")
    assert torch.equal(next(iter(loader)), expected)
    check()


@pytest.mark.parametrize("preemptions", [0, 1000])
def test_a_sleeping_team_outnumbers_the_cores_only_while_they_are_contended(two_threads, monkeypatch, preemptions):
    cores = len(os.sched_getaffinity(0))
    if cores < 2:
        pytest.skip("two threads on one core never spin")
    monkeypatch.setattr(threads, "_usage", iter([(0, 0, 0), (1, 1, preemptions)]).__next__)
    monkeypatch.setattr(threads, "SECONDS_BETWEEN_LOOKS", 0)
    before = {thread.id for thread in psutil.Process().threads()}

    def reaches(count):
        deadline = time.monotonic() + 10
        while len({thread.id for thread in psutil.Process().threads()} - before) != count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    watch = threads._Watch()
    watch.look()
    assert reaches(cores if preemptions else 0)
    watch.rest()
    assert reaches(0)
