"""Fits, draws and predictions in several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
import torch
from pyro.poutine.runtime import am_i_wrapped
from torch.utils.data import DataLoader, Dataset

import pyro_rfvi as rfvi
from pyro_rfvi.runtime.modes import briefly_locked, evaluating, exclusive, seeded
from pyro_rfvi.training.prepare import choose_seed
from tests.toys import blobs, small_bnn


@contextmanager
def held_by_another_thread(lock):
    taken, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait(20)

    thread = threading.Thread(target=hold)
    thread.start()
    taken.wait()
    try:
        yield thread
    finally:
        done.set()
        thread.join()


def test_fits_and_draws_in_threads_are_what_they_are_alone():
    network, (x, y) = rfvi.networks.mlp(4, 3, hidden=(8,)), blobs(200)

    def work(seed):
        bnn = rfvi.fit(network, (x, y), method="rfvi", epochs=5, seed=seed, progress=False, device="cpu")
        return bnn.predict(x).probs, rfvi.function_draws(bnn, x, draws=20, seed=seed)

    alone, state = [work(seed) for seed in range(3)], torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(work, range(3))), alone, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not am_i_wrapped()


def test_predict_does_not_wait_for_training():
    bnn, (x, y) = small_bnn(), blobs()
    expected = bnn.calibrate((x, y)).predict(x).novelty
    with held_by_another_thread(exclusive()) as thread:
        assert torch.equal(bnn.predict(x).novelty, expected)
        assert thread.is_alive()


def test_a_seed_is_not_drawn_from_another_threads_stream():
    with ThreadPoolExecutor(1) as pool, seeded(0, torch.device("cpu")):
        state = torch.get_rng_state()
        assert not wait([pool.submit(choose_seed, None)], timeout=0.2).done
        assert torch.equal(torch.get_rng_state(), state)


class Seeded(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with seeded(7, torch.device("cpu")), evaluating(torch.nn.Identity()):
            return torch.rand(())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("lock", [exclusive, briefly_locked])
def test_a_forked_worker_does_not_wait_for_its_parents_threads(lock):
    loader = DataLoader(Seeded(), None, num_workers=1, multiprocessing_context="fork", timeout=10)
    with held_by_another_thread(lock()):
        found = list(loader)
    assert found == [Seeded()[0]]
