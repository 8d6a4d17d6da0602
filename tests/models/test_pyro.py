"""The BNN with stock Pyro parts. Validation is on, and any warning fails a test."""

import copy
import gc
import pickle
import pydoc
import weakref

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_rfvi import BNN, FusedOptim, RecordedELBO, Trajectory, contexts, function_draws, guides, likelihoods, priors
from pyro_rfvi.models import AllLayersBNN
from tests.toys import blobs, curve, phase_one, small_bnn, train


def in_phase_two(**options):
    bnn, (x, y) = small_bnn(**options), blobs()
    bnn.set_priors(priors.TrajectoryPrior(phase_one(bnn, x, y, steps=2)))
    return bnn, x, y


def snapshot(module):
    return {name: value.detach().clone() for name, value in module.named_parameters()}


def unchanged(module, before):
    return [name for name, value in module.named_parameters() if torch.equal(value, before[name])]


def test_the_documented_loop():
    train = TensorDataset(*blobs(128, classes=10, width=8))
    loader = DataLoader(train, batch_size=32, shuffle=True)
    validation_loader = DataLoader(TensorDataset(*blobs(200, classes=10, width=8, seed=1)), batch_size=64)
    backbone = nn.Sequential(nn.Linear(8, 512), nn.ReLU())

    bnn = BNN(backbone, num_features=512, likelihood=likelihoods.Categorical(10), num_data=len(train))
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
    trajectory = Trajectory(bnn)
    for epoch in range(50):
        for x, y in loader:
            svi.step(x, y)
        if epoch in (31, 33, 35, 37, 39):
            trajectory.record(loader)
        if epoch == 39:
            context = contexts.Adversarial(radius=0.1)
            bnn.set_priors(priors.TrajectoryPrior(trajectory, context=context, kl_weight=1e-3))
    bnn.calibrate(validation_loader)

    x, y = blobs(500, classes=10, width=8, seed=2)
    p = bnn.predict(x)
    assert (p.label == y).float().mean() > 0.95
    assert p.is_novel(0.05).float().mean() < 0.1
    assert bnn.predict(10 * torch.randn(100, 8)).is_novel(0.05).float().mean() > 0.9


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("particles", [{}, {"num_particles": 2}, {"num_particles": 3, "vectorize_particles": True}])
def test_every_parameter_trains_under_each_elbo(elbo, particles):
    bnn, x, y = in_phase_two()
    before, start = snapshot(bnn), bnn.predict(x).log_prob(y).mean()
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.02}), elbo(**particles))
    for _ in range(10):
        svi.step(x, y)
    assert not unchanged(bnn, before)
    assert bnn.predict(x).log_prob(y).mean() > start


@pytest.mark.parametrize(
    "optim",
    [
        lambda bnn: pyro.optim.SGD({"lr": 0.1, "momentum": 0.9}),
        lambda bnn: pyro.optim.ClippedAdam({"lr": 0.03}),
        lambda bnn: pyro.optim.AdamW({"lr": 0.03}, {"clip_norm": 1.0}),
        lambda bnn: FusedOptim(torch.optim.Adam(bnn.parameters(), 0.03, fused=True)),
    ],
)
def test_optimisers_lower_the_loss_over_n(optim):
    bnn, x, y = in_phase_two()
    per_example = poutine.scale(scale=1 / len(x))
    svi = SVI(per_example(bnn.model), per_example(bnn.guide), optim(bnn), TraceMeanField_ELBO())
    losses = [svi.step(x, y) for _ in range(15)]
    assert losses[-1] < 0.7 * losses[0] < 1


def test_a_scheduler_has_one_schedule_for_both_phases():
    bnn, (x, y) = small_bnn(), blobs()
    options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.5}
    scheduler = pyro.optim.ExponentialLR(options)
    svi, trajectory = SVI(bnn.model, bnn.guide, scheduler, TraceMeanField_ELBO()), Trajectory(bnn)
    for _ in range(3):
        svi.step(x, y)
        scheduler.step()
        trajectory.record((x, y))
    assert bnn.posterior.raw_scale.grad is None
    bnn.set_priors(priors.TrajectoryPrior(trajectory))
    svi.step(x, y)
    rates = [each.get_last_lr()[0] for each in scheduler.optim_objs.values()]
    assert rates == [0.0125] * len(list(bnn.parameters()))


def test_optimiser_settings_and_state_go_by_parameter_name():
    bnn, x, y = in_phase_two()
    before = snapshot(bnn)
    optim = pyro.optim.Adam(lambda name: {"lr": 0.0 if name.startswith("backbone") else 0.1})
    SVI(bnn.model, bnn.guide, optim, TraceMeanField_ELBO()).step(x, y)
    assert unchanged(bnn, before) == ["backbone.0.weight", "backbone.0.bias"]
    assert set(optim.get_state()) == set(before)


def test_the_module_form_owns_the_parameters():
    bnn, x, y = in_phase_two()
    loss_fn, before = TraceMeanField_ELBO()(bnn.model, bnn.guide), snapshot(bnn)
    assert set(loss_fn.parameters()) == set(bnn.parameters())
    optimizer = torch.optim.Adam(loss_fn.parameters(), lr=0.01)
    loss_fn(x, y).backward()
    optimizer.step()
    assert not unchanged(bnn, before)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_whole_functions(parallel):
    bnn, x, _ = in_phase_two()
    draws = Predictive(bnn.model, guide=bnn.guide, num_samples=5, parallel=parallel)(x)
    assert set(draws) == {"psi", "f", "y"}
    assert draws["y"].shape == (5, 96)
    psi = draws["psi"].reshape(5, 3, 9)
    assert psi.std(0).min() > 0
    torch.testing.assert_close(draws["f"].reshape(5, 96, 3), bnn.features(x) @ psi[..., :8].mT + psi[:, None, :, 8])


def test_render_model():
    bnn, x, y = in_phase_two(batch_norm=True)
    statistics = bnn.backbone[1].running_mean.clone()
    source = pyro.render_model(bnn.model, (x, y), render_distributions=True).source
    assert all(part in source for part in ("h -> f", "f -> y", "f_context_0", "context_0", "data"))
    assert torch.equal(bnn.backbone[1].running_mean, statistics)


def test_help_shows_the_generative_model():
    bnn = small_bnn()
    assert "y           ~ likelihood(f)" in pydoc.render_doc(bnn.model)
    assert "what q(Ψ) gives" in pydoc.render_doc(bnn.guide)


def test_the_backbone_runs_once():
    bnn, x, y = in_phase_two()
    bnn.set_priors(*bnn.priors, priors.IsotropicPrior(contexts.Box(size=5)), priors.IsotropicPrior())
    calls = []
    bnn.backbone.register_forward_hook(lambda module, args, output: calls.append(len(output)))
    train(bnn, x, y, steps=1)
    p = bnn.predict(x)
    assert (p.probs.sum() + p.epistemic.sum() + p.novelty.sum()).isfinite()
    bnn.predict(x, samples=10)
    assert calls == [96 + 5 + 32, 96, 96]


@pytest.mark.parametrize(
    "look",
    [
        lambda bnn, x, y: bnn.predict(x),
        lambda bnn, x, y: bnn.features(x),
        lambda bnn, x, y: bnn.calibrate((x, y)),
        lambda bnn, x, y: Trajectory(bnn).record((x, y)),
        lambda bnn, x, y: Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x),
        lambda bnn, x, y: SVI(bnn.model, bnn.guide, pyro.optim.SGD({"lr": 1}), Trace_ELBO()).evaluate_loss(x, y),
    ],
)
@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True), (False, False)])
def test_looking_leaves_statistics_and_modes_alone(look, modes):
    bnn, x, y = in_phase_two(batch_norm=True)
    bnn.train(modes[0]).backbone[1].train(modes[1])
    state, flags = copy.deepcopy(bnn.backbone.state_dict()), [layer.training for layer in bnn.modules()]
    look(bnn, x + 5, y)
    torch.testing.assert_close(bnn.backbone.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in bnn.modules()] == flags


def test_context_inputs_stay_out_of_batch_statistics():
    bnn, (x, y) = small_bnn(batch_norm=True), blobs()
    plain = copy.deepcopy(bnn)
    bnn.set_priors(priors.IsotropicPrior(contexts.Box(100.0, 200.0)))
    ours, theirs = (poutine.trace(each.guide).get_trace(x, y).nodes["h"]["value"] for each in (bnn, plain))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(bnn.backbone.state_dict(), plain.backbone.state_dict())


def test_two_models_and_a_copy_train_side_by_side():
    first, x, y = in_phase_two()
    models = [first, copy.deepcopy(first), small_bnn(features=5, posterior=guides.Point)]
    svis = [SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.01}), TraceMeanField_ELBO()) for bnn in models]
    for trained in [0, 1, 2, 0, 1]:
        before = [snapshot(bnn) for bnn in models]
        svis[trained].step(x, y)
        for index, bnn in enumerate(models):
            assert unchanged(bnn, before[index]) == ([] if index == trained else list(before[index]))


def test_channels_last_and_assigned_weights_train():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    bnn = BNN(backbone, 16, likelihoods.Categorical(2), 8, posterior=guides.Point)
    for _ in range(2):
        before = snapshot(bnn)
        train(bnn, torch.randn(8, 3, 4, 4), torch.arange(8) % 2, steps=1)
        assert not unchanged(bnn, before)
        bnn.load_state_dict(copy.deepcopy(bnn.state_dict()), assign=True)
    assert not backbone[0].weight.is_contiguous()


def test_frozen_weights_stay_frozen():
    bnn, x, y = in_phase_two()
    bnn.backbone.requires_grad_(False)
    before = snapshot(bnn)
    train(bnn, x, y, steps=1)
    assert unchanged(bnn, before) == ["backbone.0.weight", "backbone.0.bias"]


def test_a_deleted_model_is_freed_and_a_live_one_is_kept():
    first, x, y = in_phase_two()
    second = copy.deepcopy(first)
    train(second, x, y, steps=1)
    references = [weakref.ref(part) for part in (first, *first.parameters())]
    del first
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert dict(pyro.get_param_store().named_parameters())["posterior.loc"] is second.posterior.loc
    del second
    gc.collect()
    assert not pyro.get_param_store()


def test_a_trained_model_and_its_backbone_pickle():
    bnn, x, y = in_phase_two()
    train(bnn, x, y, steps=1)
    assert torch.equal(pickle.loads(pickle.dumps(bnn.backbone))(x), bnn.features(x))
    assert torch.equal(pickle.loads(pickle.dumps(bnn)).predict(x).probs, bnn.predict(x).probs)


def test_inside_a_parent_module():
    parent, (x, y) = PyroModule(), blobs()
    parent.net = small_bnn(posterior=guides.Point)
    before = snapshot(parent)
    with parent._pyro_context:
        train(parent.net, x, y, steps=1)
    assert not unchanged(parent, before)
    assert set(pyro.get_param_store()) == set(before)


def test_nothing_is_made_on_the_default_device():
    bnn, x, y = in_phase_two(batch_norm=True)
    with torch.device("meta"):
        bnn.set_priors(priors.TrajectoryPrior(phase_one(bnn, x, y, steps=1), relative=True, subsets=(2, 8)))
        losses = train(bnn, x, y, steps=2)
        p = bnn.calibrate((x, y)).predict(x)
        outputs = [p.probs, p.epistemic, p.novelty, p.sets(0.9), p.log_prob(y), bnn.predict(x, samples=2).probs]
        outputs.append(Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x)["f"])
    assert all(output.device.type == "cpu" and output.isfinite().all() for output in outputs)
    assert 0 < losses[-1] < 1e3


def calibrated():
    """A model whose calibration does most of the work, since it has hardly trained."""
    bnn, (x, y) = small_bnn(), blobs(200)
    bnn.set_priors(priors.WeightPrior())
    return bnn.calibrate_on(*bnn.read((x, y)), discriminant=True), x, y


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("supplied", [False, True])
def test_calibration_does_not_reach_the_priors_or_a_samplers_weights(parallel, supplied):
    bnn, x, _ = calibrated()
    assert bnn.calibration.has_discriminant and bnn.calibration.scaling.scale != 1
    samples = {"psi": torch.randn(4, 3, 9)} if supplied else None
    draws = Predictive(bnn.model, samples, num_samples=4, parallel=parallel, return_sites=["psi", "f"])(x)
    psi = draws["psi"].reshape(4, 3, 9)
    torch.testing.assert_close(draws["f"].reshape(4, 200, 3), bnn.features(x) @ psi[..., :8].mT + psi[:, None, :, 8])


def test_calibration_reaches_the_guides_weights_by_any_route():
    bnn, x, _ = calibrated()
    bnn.posterior.raw_scale.data.fill_(-30)
    with torch.no_grad(), poutine.mask(mask=False):
        replayed = (
            poutine.replay(bnn.latent, poutine.trace(bnn.guide).get_trace(x))(x).f / bnn.calibration.scaling.scale
        )
    for f in (
        replayed,
        Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x)["f"][0, 0],
        Predictive(bnn.model, guide=bnn.guide, num_samples=2, parallel=True)(x)["f"][0, 0],
        Predictive(bnn.model, Predictive(bnn.guide, num_samples=2)(x))(x)["f"][0, 0],
    ):
        torch.testing.assert_close(f.softmax(-1), bnn.predict(x).probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [BNN, AllLayersBNN])
def test_draws_from_a_prior_are_the_same_before_and_after_calibration(kind):
    bnn, (x, y) = kind(small_bnn().backbone, 8, likelihoods.Categorical(3), 96), blobs()

    def draws():
        torch.manual_seed(0)
        functions = function_draws(bnn, x, priors.IsotropicPrior(), draws=3) if kind is BNN else None
        return Predictive(bnn.model, num_samples=3)(x), functions

    before = draws()
    assert bnn.calibrate((x, y)).calibration.scaling.scale != 1
    torch.testing.assert_close(draws(), before, rtol=0, atol=0)


def test_scoring_leaves_the_shape_of_the_answers_alone():
    bnn, (x, y) = small_bnn(likelihoods.Gaussian()), curve()
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({}), TraceMeanField_ELBO())
    for trained, scored in ((y, y[:, None]), (y[:, None], y)):
        svi.step(x, trained)
        assert svi.evaluate_loss(x, scored) == pytest.approx(svi.evaluate_loss(x, trained))
        svi.evaluate_loss(x, scored)
        Predictive(bnn.model, guide=bnn.guide, num_samples=1)(x, scored)
        assert bnn.calibrate((x, scored)).predict(x).mean.shape == trained.shape


def test_the_model_and_guide_keep_their_identity_without_keeping_the_network():
    bnn, (x, y) = small_bnn(), blobs()
    assert bnn.model is bnn.model and bnn.guide is bnn.guide
    assert copy.deepcopy(bnn).model is not bnn.model
    elbo, calls = RecordedELBO(bnn), []
    bnn.backbone.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        elbo.loss_and_grads(bnn.model, bnn.guide, x, y)
    assert len(calls) == 1
    bnn = small_bnn()
    reference = weakref.ref(bnn.model.owner)
    del bnn
    assert reference() is None
