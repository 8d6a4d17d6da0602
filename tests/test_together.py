"""Ensemble members that train as one batched network, against the same members trained apart."""

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.training import prepare, steps
from pyro_rfvi.training.together import Together

from .toys import blobs, curve


@pytest.mark.parametrize(
    ("data", "outputs", "options"),
    [
        (blobs, 3, {"method": "map", "class_weight": [1, 2, 3]}),
        (lambda: blobs(200, classes=5), 5, {"batch_size": 60}),
        (curve, 1, {"method": "rfvi"}),
        (
            lambda: (curve()[0], curve()[1][:, None]),
            2,
            {"likelihood": likelihoods.StudentT(noise="input"), "method": "rfvi"},
        ),
    ],
)
def test_each_member_takes_the_steps_that_it_would_alone(data, outputs, options, monkeypatch):
    monkeypatch.setattr(dist.Normal, "rsample", lambda self, shape=(): self.loc + 0.7 * self.scale)
    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 0 if outputs == 1 else 10_000)
    network, (x, y) = networks.mlp(4, outputs, (8, 8), nn.GELU).double(), data()

    def runs():
        members = [prepare(network, (x, y), epochs=6, seed=0, member=m, device="cpu", **options) for m in range(3)]
        for run in members:
            run.seed = 0  # the same batches
        return members

    together = runs()
    assert Together.accepts(together[0])
    Together(together).run()
    for joined, apart in zip(together, runs(), strict=True):
        torch.testing.assert_close(joined.finish().state_dict(), apart.run().finish().state_dict())
        assert joined.bnn.posterior.loc.untyped_storage().nbytes() == joined.bnn.posterior.loc.nbytes
        assert len(joined.bnn.history) == 6


@pytest.mark.parametrize(
    ("layer", "options"),
    [(nn.BatchNorm1d(8), {}), (nn.ReLU(), {"method": "fseb"}), (nn.ReLU(), {"freeze_backbone": True})],
)
def test_other_ensembles_train_one_by_one(layer, options):
    network = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 3))
    assert not Together.accepts(prepare(network, blobs(), **options))
    ensemble = rfvi.fit_ensemble(network, blobs(), members=2, epochs=15, seed=0, progress=False, **options)
    assert rfvi.evaluate(ensemble, blobs(seed=1), samples=3)["accuracy"] > 0.75
    assert not torch.equal(*(member.posterior.loc for member in ensemble.members))


def test_a_likelihood_of_ones_own_trains_one_by_one():
    class Own(likelihoods.Gaussian):
        pass

    assert not Together.accepts(prepare(networks.mlp(4, 1), curve(), likelihood=Own()))


def test_a_callbacks_calibration_expires_with_the_next_steps():
    def calibrate_once(bnn, row):
        if row["epoch"] == 1:
            bnn.calibrate(blobs(seed=1))

    options = {"members": 2, "epochs": 3, "seed": 0, "progress": False, "callback": calibrate_once}
    ensemble = rfvi.fit_ensemble(networks.mlp(4, 3), blobs(), **options)
    assert not any(member.calibration.fresh for member in ensemble.members)
