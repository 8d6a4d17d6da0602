"""The script that test_distributed.py runs alone and under torchrun. It saves what it found, for each rank."""

import os
import sys
from unittest import mock

import pyro.distributions as dist
import torch
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_rfvi as rfvi
from tests.toys import blobs, curve, small_bnn

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def loader(x, y, size):
    dataset = TensorDataset(x, y)
    return DataLoader(dataset, size // WORLD, sampler=DistributedSampler(dataset, shuffle=False) if WORLD > 1 else None)


def relative_prior(run):
    return [rfvi.priors.TrajectoryPrior(run.trajectory, kl_weight=0.5, relative=True)]


def fitted(network, data, **options):
    calls = []
    bnn = rfvi.fit(network.double(), data(131), epochs=5, seed=0, callback=lambda *_: calls.append(1), **options)
    assert len(calls) == (5 if RANK == 0 else 0)
    x, y = data(51, seed=1)
    scores = rfvi.evaluate(bnn, loader(x, y, 16), ood={"far": loader(3 * x, y, 16)})
    return {"state": bnn.state_dict(), "scores": scores, "history": bnn.history}


def own_loop():
    torch.manual_seed(0)
    bnn, batches = small_bnn().double(), loader(*blobs(), 32)
    loss_fn, trajectory = TraceMeanField_ELBO()(bnn.model, bnn.guide), rfvi.Trajectory(bnn)
    loss_fn = DistributedDataParallel(loss_fn, find_unused_parameters=True) if WORLD > 1 else loss_fn
    optimizer = torch.optim.Adam(bnn.parameters(), 0.01)
    for epoch in range(3):
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(x, y).backward()
            optimizer.step()
        trajectory.record(batches)
        if epoch == 1:
            bnn.set_priors(rfvi.priors.TrajectoryPrior(trajectory, kl_weight=0.5, relative=True))
    return {"state": bnn.calibrate(loader(*blobs(41, seed=1), 16)).state_dict(), "means": trajectory.means}


def main(folder):
    torch.manual_seed(RANK)  # so the ranks' networks start apart
    mlp, recipe = rfvi.networks.mlp, rfvi.Recipe("relative", relative_prior, switch=0.6, snapshots=3)
    noisy = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    with mock.patch.object(dist.Normal, "rsample", lambda self, shape=(): self.loc + 0.7 * self.scale):
        results = {
            "classes": fitted(mlp(4, 3), blobs, method=recipe, batch_size=25, device="cpu"),
            "values": fitted(mlp(4, 1), curve, method="rfvi", device="cpu"),
            "frozen": fitted(mlp(4, 3), blobs, method=recipe, freeze_backbone=True, device="cpu"),
            "accumulated": fitted(mlp(4, 3), blobs, method="map", accumulate=3, device="cpu"),
            "own loop": own_loop(),
        }
    results["noisy"] = fitted(noisy, blobs, method="tfvi-isotropic", device="cpu")
    torch.save(results, f"{folder}/{WORLD}-{RANK}.pt")
    if WORLD > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
