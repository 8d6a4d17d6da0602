"""The trajectory's statistics (Eq. 7-9), and the prior that they give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceMeanField_ELBO
from torch import nn

from pyro_rfvi import BNN, Trajectory, contexts, likelihoods, priors
from pyro_rfvi.contexts import Points
from pyro_rfvi.likelihoods.grouping import Grouping
from tests.toys import blobs, curve, small_bnn

close = torch.testing.assert_close


def recorded(snapshots, likelihood=None, bins=10, weight_offset=0.0, step=0.1):
    """The trajectory of a network whose inputs are its features, and its last layer at each snapshot."""
    bnn = BNN(nn.Identity(), snapshots[0][0].shape[1], likelihood or likelihoods.Categorical(3), 96)
    bnn.posterior.loc.data += weight_offset
    trajectory, weights = Trajectory(bnn, bins), []
    for h, y in snapshots:
        bnn.posterior.loc.data += step * torch.randn_like(bnn.posterior.loc)
        weights.append(bnn.posterior.loc.detach().double().clone())
        trajectory.record(list(zip(h.split(40), y.split(40), strict=True)))
    return trajectory, torch.stack(weights)


def moments(snapshots):
    """Eq. 7 and 8. A group's mean is over the snapshots that have it."""
    means, variances = {}, []
    for h, y in snapshots:
        deviations = []
        for k in y.unique().tolist():
            means.setdefault(k, []).append(h[y == k].double().mean(0))
            deviations.append(h[y == k] - means[k][-1])
        variances.append(torch.cat(deviations).square().mean(0))
    return torch.stack([torch.stack(means[k]).mean(0) for k in sorted(means)]), torch.stack(variances).mean(0)


def assert_moments(trajectory, snapshots):
    means, variance = moments(snapshots)
    close(trajectory.means[trajectory.sightings > 0], means, rtol=1e-12, atol=1e-12)
    close(trajectory.variance, variance, rtol=1e-9, atol=0)
    close(trajectory.prototypes().means, means.float())


@pytest.mark.parametrize("offset", [0.0, 1e5])
def test_the_statistics_survive_large_offsets_in_float32(offset):
    snapshots = [(h + offset, y) for h, y in (blobs(90 + seed, seed=seed) for seed in range(4))]
    trajectory, weights = recorded(snapshots, weight_offset=offset)
    assert_moments(trajectory, snapshots)
    close(trajectory.weight_mean, weights.mean(0))
    close(trajectory.weight_variance, weights.var(0, correction=0), rtol=1e-7, atol=0)


def test_responsibilities_and_the_attack_ignore_an_offset():
    y = torch.arange(96) % 3
    h = (4 * (torch.randn(96, 64) + torch.randn(3, 64)[y])).round() / 4  # stays exact beside 2¹⁸
    results = []
    for offset in (0, 2**18):
        prior = priors.TrajectoryPrior(recorded([(h + offset, y)] * 2)[0], contexts.Adversarial(0.25))
        z = prior.context.points(Points(h + offset, None, 3), None).features
        results.append((prior.prototypes.responsibilities(h + offset), z - offset))
    close(results[0][0], results[1][0], rtol=0, atol=0.01)
    assert (results[0][1] == results[1][1]).float().mean() > 0.98


@pytest.mark.parametrize("missing", [(1, 1, 1), (0, 9, 9), (9, 2, 9), (0, 1, 2)])
def test_absent_classes_are_left_out(missing):
    snapshots = [(h[y != k], y[y != k]) for k, (h, y) in zip(missing, [blobs(seed=s) for s in range(3)], strict=True)]
    assert_moments(recorded(snapshots)[0], snapshots)


def test_a_dead_feature_gets_a_share_of_the_mean_variance():
    h, y = blobs()
    h[:, 0] = y  # constant within each class
    means, variance = moments([(h, y)])
    variance[0] = 0.01 * variance.mean()
    z = h.double().lerp(means.mean(0), 0.9)
    expected = (-((z[:, None] - means) ** 2 / variance).sum(-1) / 8).softmax(1)
    close(recorded([(h, y)])[0].prototypes().responsibilities(z.float()), expected.float())


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_bins_span_the_first_snapshots_targets_and_empty_ones_are_left_out(shape):
    h, y = torch.randn(6, 4), torch.tensor([10.0, 10.9, 11.1, 11.9, 14.1, 15.0])
    later = torch.tensor([-50.0, 10.5, 11.5, 11.5, 14.5, 99.0])
    trajectory, _ = recorded([(h, y.view(shape)), (2 * h, later.view(shape))], likelihoods.Gaussian(), bins=5)
    bins = torch.tensor([0, 0, 1, 1, 4, 4])
    assert_moments(trajectory, [(h, bins), (2 * h, bins)])


def test_vectors_are_clustered_whatever_their_units_and_the_global_seed():
    h, cluster = blobs()
    corners = torch.tensor([[0.0, 0.0, 5.0], [0.0, 1.0, 5.0], [1.0, 1.0, 5.0]])
    y = (corners[cluster] + 0.05 * torch.randn(96, 3) * torch.tensor([1, 1, 0])) * torch.tensor([1e4, 1e-3, 1])
    trajectory, _ = recorded([(h, y)], likelihoods.Gaussian(3), bins=3)
    groups = trajectory.grouping(y)
    assert torch.equal(groups[:, None] == groups, cluster[:, None] == cluster)
    assert_moments(trajectory, [(h, groups)])
    assert torch.equal(Grouping.of_values(y, 7)(y), Grouping.of_values(y, 7)(y))
    assert Grouping.of_values(corners[cluster], 10).size == 3


def test_outputs_that_describe_noise_are_left_out():
    trajectory, weights = recorded([curve()] * 2, likelihoods.Gaussian(noise="input"))
    close(trajectory.weight_mean, weights.mean(0)[:1])


@pytest.mark.parametrize("number", [0, 1])
def test_a_prior_needs_two_snapshots(number):
    trajectory = Trajectory(BNN(nn.Identity(), 4, likelihoods.Categorical(3), 96))
    for _ in range(number):
        trajectory.record(blobs())
    with pytest.raises(ValueError, match=f"at least 2 snapshots, got {number}"):
        priors.TrajectoryPrior(trajectory)


def test_a_prior_needs_a_last_layer_that_moved():
    with pytest.raises(ValueError, match="train between them"):
        priors.TrajectoryPrior(recorded([blobs()] * 2, step=0.0)[0])


def test_later_snapshots_change_no_prior_and_a_refused_one_changes_nothing():
    (h, y), (trajectory, _) = blobs(), recorded([blobs()] * 2)
    prior = priors.TrajectoryPrior(trajectory)
    before = prior.distribution(Points(h, None, 3))
    trajectory.record((5 * h, y))
    after = prior.distribution(Points(h, None, 3))
    close((after.mean, after.variance), (before.mean, before.variance))
    for bad, message in [((h / 0, y), "not finite"), ((h, y + 1), "Labels")]:
        with pytest.raises(ValueError, match=message):
            trajectory.record(bad)
    assert_moments(trajectory, [(h, y), (h, y), (5 * h, y)])


def test_memory_is_flat_in_the_snapshots():
    def held(number):
        state = dict(vars(recorded([blobs(12)] * number)[0]))
        assert not any(isinstance(value, list | dict | tuple) for value in state.values())
        tensors = [value for value in state.values() if isinstance(value, torch.Tensor)]
        assert not any(tensor.requires_grad for tensor in tensors)
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    assert held(2) == held(20)


@given(
    seed=st.integers(0, 2**16),
    width=st.sampled_from([1, 3, 64, 2048]),
    classes=st.integers(2, 12),
    present=st.integers(1, 12),
    dead=st.sampled_from([0.0, 0.5, 1.0]),
    size=st.sampled_from([1e-4, 1.0, 1e3]),
    spread=st.sampled_from([0.0, 0.01, 1.0, 100.0]),
    step=st.sampled_from([1e-6, 0.1]),
    regression=st.booleans(),
)
def test_everything_is_finite_for_any_statistics(seed, width, classes, present, dead, size, spread, step, regression):
    torch.manual_seed(seed)
    y = torch.randint(min(classes, present), (24,))
    means = torch.randn(classes, width) * (2 * torch.randn(classes, 1)).exp()  # norms far apart
    h = size * (means[y] + spread * torch.randn(24, width)) * (torch.rand(width) >= dead)
    y, likelihood = (y.float(), likelihoods.Gaussian()) if regression else (y, likelihoods.Categorical(classes))
    trajectory, _ = recorded([(h, y)] * 2, likelihood, step=step)
    bnn, prior = trajectory.bnn, priors.TrajectoryPrior(trajectory, top_k=3, subsets=(2, 8))
    bnn.set_priors(prior)

    x = torch.cat([h[:8], h[8:16].lerp(h[16:], 0.5), 10 * size * torch.randn(8, width)])  # usual, between, OOD
    points = prior.context.points(Points(x, None, likelihood.num_functions), None)
    p = prior.distribution(points)
    assert (p.variance > 0).all()
    loss = TraceMeanField_ELBO().differentiable_loss(bnn.model, bnn.guide, x, y)
    gradients = torch.autograd.grad(loss, list(bnn.parameters()))
    assert all(tensor.isfinite().all() for tensor in (points.features, p.mean, p.variance, loss, *gradients))


def test_a_feature_that_is_dead_in_one_class_has_a_mean_of_exactly_zero():
    x, y = torch.rand(90, 20, dtype=torch.float64), torch.arange(90) % 3
    x[y == 0] = 0
    trajectory = Trajectory(BNN(torch.nn.Identity(), 20, likelihoods.Categorical(3), 90).double())
    trajectory.record((x, y))
    assert not trajectory.means[0].any()


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("saved_after", [0, 2])
def test_a_loaded_trajectory_goes_on_as_the_saved_one(regression, saved_after, tmp_path):
    bnn = small_bnn(likelihoods.Gaussian() if regression else None)
    first, second = Trajectory(bnn, bins=4), Trajectory(bnn)
    for number in range(4):
        if number == saved_after:
            torch.save(first.state_dict(), tmp_path / "trajectory.pt")
            second.load_state_dict(torch.load(tmp_path / "trajectory.pt", weights_only=True))
        bnn.posterior.loc.data += torch.randn_like(bnn.posterior.loc)
        for trajectory in (first, second) if number >= saved_after else (first,):
            trajectory.record((curve if regression else blobs)(seed=number))
    ours, theirs = (priors.TrajectoryPrior(trajectory).state_dict() for trajectory in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert second.num_snapshots == 4
