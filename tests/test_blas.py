"""Test that tevol limits BLAS to one thread during its own work, and only then."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import tevol
from tevol.blas import limit_blas_threads
from tevol.progress import report_progress


def get_thread_counts():
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture(autouse=True)
def _allow_two_threads():
    """Set a limit of two threads, from a thread that exits and so keeps no control of it."""
    tevol.invert  # noqa: B018 - loads every BLAS library
    with ThreadPoolExecutor(1) as executor:
        limiter = executor.submit(threadpool_limits, 2, "blas").result()
    if get_thread_counts() != {2}:
        pytest.skip("The BLAS library has no process-wide thread limit.")
    yield
    with ThreadPoolExecutor(1) as executor:
        executor.submit(limiter.restore_original_limits).result()


@pytest.mark.parametrize("is_lazy", [False, True])
def test_estimator_runs_with_one_thread_and_the_environment_is_restored(is_lazy):
    def return_thread_count(data):
        return tevol.Estimate(data.counts, stderr=np.full((20, 20), max(get_thread_counts())))

    cell = tevol.sample("MJ2", length=8, T_evol=1000, N_seq=100)
    environment = dict(os.environ)
    fit = tevol.invert(cell.chunk() if is_lazy else cell, return_thread_count).compute()
    assert fit.stderr.max() == fit.T_evol
    assert get_thread_counts() == {2}
    assert os.environ == environment


def test_public_function_runs_with_one_thread():
    assert report_progress(get_thread_counts)() == {1}
    assert get_thread_counts() == {2}


def test_limit_ends_with_the_last_block_even_on_another_thread():
    has_started, may_finish = threading.Event(), threading.Event()

    def wait_in_block():
        with limit_blas_threads():
            has_started.set()
            may_finish.wait()

    with ThreadPoolExecutor(1) as executor:
        with limit_blas_threads():
            executor.submit(wait_in_block)
            has_started.wait()
        counts_during_last_block = get_thread_counts()
        may_finish.set()
    assert counts_during_last_block == {1}
    assert get_thread_counts() == {2}
