"""Ensemble members that train as one batched network, against the same members trained apart."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, networks, priors
from pyro_rfvi.training import prepare, steps
from pyro_rfvi.training.folds import on_fold
from pyro_rfvi.training.prepare import prepare_run
from pyro_rfvi.training.recipes import auto
from pyro_rfvi.training.stacked.trainer import Together
from tests.toys import blobs, curve


def with_a_lone_class():
    x, y = blobs(100, classes=3)
    return x, y.index_fill(0, torch.tensor(0), 3)


@pytest.mark.filterwarnings("ignore:Classes .* have one example")
@pytest.mark.parametrize(
    ("data", "outputs", "options"),
    [
        (blobs, 3, {"method": "map", "class_weight": [1, 2, 3]}),
        (lambda: blobs(200, classes=5), 5, {"batch_size": 60}),
        (with_a_lone_class, 4, {"method": "rfvi"}),  # one member's fold has all of that class
        (curve, 1, {"method": "rfvi"}),
        (curve, 1, {}),
        (
            lambda: (curve()[0], curve()[1][:, None]),
            2,
            {"likelihood": likelihoods.StudentT(noise="input"), "method": "rfvi"},
        ),
    ],
)
def test_each_member_takes_the_steps_that_it_would_alone(data, outputs, options, monkeypatch):
    monkeypatch.setattr(dist.Normal, "rsample", lambda self, shape=(): self.loc + 0.7 * self.scale)
    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 10_000 if options else 0)
    monkeypatch.setattr(contexts.Redrawn, "_uniform", lambda self, x: 1.5 * x[:7] + 1)
    network, (x, y) = networks.mlp(4, outputs, (8, 8), nn.GELU).double(), data()

    def runs():
        settings = {"epochs": 6, "validation": 0, "seed": 0, "device": "cpu", **options}
        members = [on_fold(prepare_run(network, (x, y), settings, member=m), m, 5, 0) for m in (4, 0, 1)]
        for run in members:
            run.seed = 0  # the same order
        return members

    together = runs()
    assert Together.accepts(together[0])
    Together(together).run()
    for joined, apart in zip(together, runs(), strict=True):
        torch.testing.assert_close(joined.finish().state_dict(), apart.run().finish().state_dict())
        assert joined.bnn.posterior.loc.untyped_storage().nbytes() == joined.bnn.posterior.loc.nbytes
        assert len(joined.bnn.history) == 6


def test_members_that_are_alike_draw_independent_noise_and_context_rows():
    x, y = curve(2000)
    runs = [prepare(networks.mlp(4, 1, (8,)), (x, y), epochs=5, seed=0, device="cpu") for _ in range(2)]
    stacked = Together(runs).run(until=3).bnn
    x, y = (torch.stack([values, values], 1) for values in (x, y))
    with pyro.validation_enabled(False):
        site = poutine.trace(stacked.guide).get_trace(x, y).nodes["f"]
    noise = ((site["value"] - site["fn"].mean) / site["fn"].variance.sqrt()).detach().flatten(1)
    assert torch.allclose(noise.std(1), torch.ones(2), atol=0.1) and torch.corrcoef(noise)[0, 1].abs() < 0.1
    rows = stacked.priors[0].context.new_inputs(x)
    assert (rows[:, 0] != rows[:, 1]).any(1).all()


def test_a_recipe_stacks_only_if_it_says_so_and_its_priors_do():
    def accepts(recipe):
        return Together.accepts(prepare(networks.mlp(4, 1), curve(), method=recipe))

    wrapped = rfvi.Recipe("mine", lambda run: auto.VALUES.priors(run), switch=0.5, snapshots=2)
    assert not accepts(wrapped) and accepts(replace(wrapped, stackable=True))
    for build, named in [
        (lambda run: [priors.IsotropicPrior(contexts.Batch())], "IsotropicPrior"),
        (lambda run: [priors.TrajectoryPrior(run.trajectory, contexts.Corrupted())], "Corrupted"),
    ]:
        method = replace(wrapped, priors=build, stackable=True)
        with pytest.raises(ValueError, match=f"{named} is not: give the recipe stackable=False"):
            rfvi.fit_ensemble(networks.mlp(4, 1), curve(), members=2, method=method, epochs=2, progress=False)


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


def test_folds_are_stratified_and_no_member_trains_on_its_own():
    x, y = blobs(60)
    runs = [
        on_fold(prepare_run(networks.mlp(4, 3), (x, y), {"validation": 0, "seed": 0}, member=m), m, 5, 0)
        for m in range(5)
    ]
    assert sorted(row for run in runs for row in run.splits.validation.rows.tolist()) == list(range(60))
    for run in runs:
        assert sorted([*run.splits.train.rows.tolist(), *run.splits.validation.rows.tolist()]) == list(range(60))
        assert run.splits.validation.targets.bincount().tolist() == [4, 4, 4]
        assert run.bnn.num_data == 48


def test_members_that_memorise_noise_are_calibrated_on_rows_that_they_never_saw():
    x, y = torch.randn(1100, 10), torch.randn(1100)
    method = replace(auto.VALUES, early_stopping=False)
    options = {"method": method, "folds": True, "epochs": 60, "lr": 0.03, "seed": 0, "progress": False}
    ensemble = rfvi.fit_ensemble(networks.mlp(10, 1), (x[:100], y[:100]), **options)
    assert (ensemble.predict(x[:100]).mean - y[:100]).std() < 0.6
    assert 0.88 < rfvi.evaluate(ensemble, (x[100:], y[100:]))["coverage"] < 0.995
    assert ensemble.recipe["held_out_nll"] > 1.3  # the noise's entropy is 1.42
    with pytest.raises(ValueError, match="drop either it or validation="):
        rfvi.fit_ensemble(networks.mlp(10, 1), (x, y), validation=0.2, **options)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.BatchNorm1d(8)])
def test_an_ensemble_on_folds_resumes(layer, tmp_path):
    def stop(bnn, row):
        if row["epoch"] == 4:
            raise KeyboardInterrupt

    network = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 1))
    options = {"members": 2, "folds": True, "epochs": 6, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        rfvi.fit_ensemble(network, curve(), checkpoint=tmp_path, callback=stop, seed=3, **options)
    resumed = rfvi.fit_ensemble(network, curve(), checkpoint=tmp_path, **options)
    unbroken = rfvi.fit_ensemble(network, curve(), seed=3, **options)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert [member.history for member in resumed.members] == [member.history for member in unbroken.members]
