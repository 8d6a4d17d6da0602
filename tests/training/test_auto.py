"""What method="auto" does."""

from dataclasses import replace

import pytest
import torch

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, networks, priors
from pyro_rfvi.training import prepare
from pyro_rfvi.training.recipes import RECIPES, auto
from pyro_rfvi.training.recipes.screening import destructive
from tests.toys import blobs, curve, phase_one, small_bnn


def stripes(size=240):
    """Upright or level stripes, at a random place."""
    y = torch.arange(size) % 2
    wave = torch.sin(torch.arange(8) * 1.6 + 6.3 * torch.rand(size, 1, 1, 1)).expand(-1, 1, 8, 8)
    return torch.where(y.view(-1, 1, 1, 1) == 1, wave, wave.mT) + 0.3 * torch.randn(size, 1, 8, 8), y


def kinds(bnn):
    return [type(prior) for prior in bnn.priors]


def test_only_corruptions_that_leave_no_answer_are_kept():
    run = prepare(networks.small_cnn(2, image_size=8), stripes(), method="map", epochs=4, seed=0).run()
    corruptions = {
        "keeps the label": lambda x: -x,
        "keeps the label, and looks OOD": lambda x: 3 * x,
        "gives the other class": lambda x: x.mT,
        "leaves no answer": torch.randn_like,
    }
    assert destructive(list(corruptions.values()), run.bnn, run.data.sample) == [corruptions["leaves no answer"]]


def test_images_get_both_priors_and_the_discriminant():
    bnn = rfvi.fit(networks.small_cnn(2, image_size=8), stripes(), epochs=5, seed=0, progress=False)
    assert kinds(bnn) == [priors.TrajectoryPrior, priors.IsotropicPrior]
    assert not {"transpose", "invert"} & {corrupt.__name__ for corrupt in bnn.priors[1].context.corruptions}
    assert (bnn.recipe["method"], bnn.calibration.with_discriminant) == ("auto", True)
    assert rfvi.evaluate(bnn, stripes())["accuracy"] > 0.99
    assert bnn.predict(torch.randn(50, 1, 8, 8)).is_novel(0.05).float().mean() > 0.9


def with_and_without(network, data, fewer_priors, **options):
    """The uncalibrated last states of "auto", and of the same run with `fewer_priors` from the switch on."""
    recipe = replace(auto.VALUES if data[1].is_floating_point() else auto.CLASSES, early_stopping=False)
    run = prepare(network, data, method=recipe, seed=0, device="cpu", precision="float32", **options)
    run.run(until=run.switch_step // run.steps_per_epoch)
    return [run.branch(each).run().finish(False) for each in (recipe, replace(recipe, priors=fewer_priors))]


def test_the_prior_at_corruptions_makes_the_network_unsure_of_corrupted_images():
    models = with_and_without(networks.small_cnn(2, image_size=8), stripes(), auto.on_the_trajectory, epochs=15)
    x, y = stripes()
    corrupted = torch.cat([corrupt(x) for corrupt in models[0].priors[1].context.corruptions])
    ours, without = (bnn.predict(corrupted).entropy.mean() for bnn in models)
    assert ours > 1.3 * without and rfvi.evaluate(models[0], (x, y))["accuracy"] > 0.99


def test_the_trajectory_prior_keeps_a_classifiers_variance_from_collapsing():
    def no_weight(run):
        return [priors.TrajectoryPrior(run.trajectory, kl_weight=0)]

    x, y = blobs(300)
    models = with_and_without(networks.mlp(4, 3, (32,)), (x, y), no_weight, epochs=20)
    ours, without = (bnn.predict(x).variance.mean() for bnn in models)
    assert ours > 2 * without


def test_the_prior_at_redrawn_rows_widens_the_intervals_beyond_the_data():
    def the_papers(run):
        return [priors.TrajectoryPrior(run.trajectory)]

    x, y = curve(300)
    models = with_and_without(networks.mlp(4, 1, (32, 32)), (x, y), the_papers, epochs=40)
    beyond = x.index_fill(1, torch.tensor(1), 5)
    ours, without = (bnn.predict(beyond).std.mean() / bnn.predict(x).std.mean() for bnn in models)
    assert ours > 1.07 * without


@pytest.mark.parametrize("members", [None, 2])
def test_the_resolved_recipe_is_recorded_and_saved(members, tmp_path):
    arguments, options = (networks.mlp(4, 3, (8,)), blobs()), {"method": "rfvi", "epochs": 3, "progress": False}
    model = rfvi.fit_ensemble(*arguments, members=members, **options) if members else rfvi.fit(*arguments, **options)
    rfvi.save(model, tmp_path / "model")
    loaded = rfvi.load(tmp_path / "model")
    assert loaded.recipe == model.recipe
    expected = {"method": "rfvi", "switch": 0.8, "snapshots": 5, "posterior": "MeanField", "discriminant": False}
    for part in (loaded, *getattr(loaded, "members", ())):
        (prior,) = part.recipe["priors"]
        assert expected.items() <= part.recipe.items() and prior["context"]["type"] == "Adversarial"
        assert {"type": "TrajectoryPrior", "kl_weight": 0.1, "relative": True, "top_k": 3}.items() <= prior.items()


@pytest.mark.parametrize("case", ["table", "frozen", "labels"])
def test_other_tasks_get_the_trajectory_prior_alone(case):
    x, y = blobs() if case == "table" else stripes()
    network = networks.mlp(x.shape[1], 3) if case == "table" else networks.small_cnn(2, image_size=8)
    options = {"freeze_backbone": case == "frozen"}
    if case == "labels":
        y, options = torch.stack([y, 1 - y], dim=1), {"likelihood": likelihoods.Bernoulli(2)}
    assert kinds(rfvi.fit(network, (x, y), epochs=3, progress=False, **options)) == [priors.TrajectoryPrior]


def test_on_cached_features_a_recipe_sees_the_whole_model_and_its_inputs():
    def build(run):
        x, _ = run.data.train.first_batch()
        seen.append((run.bnn, x.shape[1:], run.bnn.features(x).shape[1]))
        return [priors.WeightPrior()]

    seen, recipe = [], rfvi.Recipe("mine", build, on_features=True)
    arguments, options = (networks.mlp(4, 3, (8,)), blobs()), {"freeze_backbone": True, "epochs": 1}
    run = prepare(*arguments, method=recipe, **options)
    assert run.is_cached and seen == [(run.run().finish(), (4,), 8)]
    with pytest.raises(ValueError, match="give the recipe on_features=False"):
        prepare(*arguments, method=replace(RECIPES["tfvi-linearized"], on_features=True), **options).run()


def test_the_named_methods_take_no_discriminant():
    bnn = rfvi.fit(networks.small_cnn(2, image_size=8), stripes(), method="rfvi", epochs=2, progress=False)
    assert kinds(bnn) == [priors.TrajectoryPrior] and not bnn.calibration.has_discriminant


@pytest.mark.parametrize("weight", [{"kl_weight": 0.1, "relative": True}, {"kl_weight": 0.01}, {"kl_weight": 1.0}])
def test_the_trajectory_prior_at_the_batch_does_not_undo_training_on_wrong_labels(weight):
    def at_the_batch(run):
        return [priors.TrajectoryPrior(run.trajectory, contexts.Batch(), std_scale=3, temperature=0.25, **weight)]

    (x, y), recipe = blobs(2000, classes=10, width=16), rfvi.Recipe("mine", at_the_batch, switch=0.3, snapshots=5)
    wrong = torch.where(torch.rand(2000) < 0.6, torch.randint(10, (2000,)), y)
    bnn = rfvi.fit(networks.mlp(16, 10, (48, 48)), (x, wrong), method=recipe, epochs=12, seed=0, progress=False)
    assert rfvi.evaluate(bnn, (x, y))["accuracy"] > 0.95


@pytest.mark.parametrize("context", [contexts.Batch(), contexts.Redrawn()])
def test_the_trajectory_priors_mean_never_trains_the_backbone(context):
    (x, y), bnn = curve(), small_bnn(likelihoods.Gaussian())
    prior = priors.TrajectoryPrior(phase_one(bnn, x, y), context)
    points = bnn.context_points(x, {0: prior})[1][0]
    q, _ = prior.pair(bnn.posterior(), points)
    reaches = [torch.autograd.grad(v.sum(), points.features, allow_unused=True)[0] for v in (q.mean, q.variance)]
    assert [gradient is not None for gradient in reaches] == [False, isinstance(context, contexts.Redrawn)]


def test_a_run_cannot_branch_into_a_method_with_another_posterior():
    run = prepare(networks.mlp(4, 3), blobs(), method="map", epochs=5).run(until=2)
    with pytest.raises(ValueError, match="posterior is a Point, and rfvi needs a MeanField"):
        run.branch("rfvi")
