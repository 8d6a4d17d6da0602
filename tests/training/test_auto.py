"""What method="auto" does for classes."""

import pytest
import torch

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, networks, priors
from pyro_rfvi.training import prepare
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
        "keeps the label, and looks strange": lambda x: 3 * x,
        "gives the other class": lambda x: x.mT,
        "leaves no answer": torch.randn_like,
    }
    assert destructive(list(corruptions.values()), run.bnn, run.data.sample) == [corruptions["leaves no answer"]]


def test_images_get_both_priors_and_the_evidence():
    bnn = rfvi.fit(networks.small_cnn(2, image_size=8), stripes(), epochs=5, seed=0, progress=False)
    assert kinds(bnn) == [priors.TrajectoryPrior, priors.IsotropicPrior]
    assert not {"transpose", "invert"} & {corrupt.__name__ for corrupt in bnn.priors[1].context.corruptions}
    assert (bnn.recipe["method"], bnn.calibration.with_discriminant) == ("auto", True)
    assert rfvi.evaluate(bnn, stripes())["accuracy"] > 0.99
    assert bnn.predict(torch.randn(50, 1, 8, 8)).is_novel(0.05).float().mean() > 0.9


@pytest.mark.parametrize("case", ["table", "frozen", "labels"])
def test_other_tasks_get_the_trajectory_prior_alone(case):
    x, y = blobs() if case == "table" else stripes()
    network = networks.mlp(x.shape[1], 3) if case == "table" else networks.small_cnn(2, image_size=8)
    options = {"freeze_backbone": case == "frozen"}
    if case == "labels":
        y, options = torch.stack([y, 1 - y], dim=1), {"likelihood": likelihoods.Bernoulli(2)}
    assert kinds(rfvi.fit(network, (x, y), epochs=3, progress=False, **options)) == [priors.TrajectoryPrior]


def test_the_named_methods_take_no_evidence():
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
