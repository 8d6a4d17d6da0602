"""Building a BNN, and the forms of input that it takes."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, guides, likelihoods, networks, priors
from pyro_rfvi.models import SNGP
from tests.toys import blobs, curve, phase_one, small_bnn, train


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)

    def forward(self, left, right):
        return self.linear(torch.cat([left, right], dim=1)).tanh()


class Whole(Keywords):
    def forward(self, batch):
        return super().forward(**batch)


def through_both_phases(bnn, x, y):
    torch.manual_seed(0)
    bnn.set_priors(priors.TrajectoryPrior(phase_one(bnn, x, y, steps=2)))
    train(bnn, x, y, steps=3)
    return bnn.calibrate((x, y)).predict(x)


@pytest.mark.parametrize("bias", [True, False])
def test_from_network_starts_as_the_network_and_leaves_it_alone(bias):
    network, (x, y) = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3, bias=bias)), blobs()
    expected = network(x).softmax(-1).detach()
    bnn = BNN.from_network(network, x[:1], likelihood=likelihoods.Categorical(3), num_data=96)
    torch.testing.assert_close(bnn.predict(x).probs, expected)
    train(bnn, x, y)
    assert torch.equal(network(x).softmax(-1), expected)


def test_removing_the_priors_gives_the_point_estimate_back():
    bnn, (x, _) = small_bnn(), blobs()
    point = bnn.predict(x).probs
    bnn.posterior.raw_scale.data.fill_(1)
    bnn.set_priors(priors.IsotropicPrior())
    assert bnn.predict(x).epistemic.min() > 0.1
    bnn.set_priors()
    assert torch.equal(bnn.predict(x).probs, point)


@pytest.mark.parametrize(("data", "likelihood"), [(blobs, likelihoods.Categorical(3)), (curve, likelihoods.Gaussian())])
def test_a_column_of_targets_gives_the_same_model(data, likelihood):
    (x, y), bnn = data(), small_bnn(likelihood)
    flat, column = (through_both_phases(copy.deepcopy(bnn), x, targets) for targets in (y, y[:, None]))
    torch.testing.assert_close(flat.log_prob(y), column.log_prob(y))
    if data is curve:
        assert (flat.mean.shape, column.mean.shape) == ((96,), (96, 1))


@pytest.mark.parametrize("backbone", [Keywords, Whole])
def test_mappings_give_the_same_model_as_tensors(backbone):
    x, y = blobs()
    mapped, plain = BNN(backbone(), 8, likelihoods.Categorical(3), 96), small_bnn()
    plain.backbone[0].load_state_dict(mapped.backbone.linear.state_dict())
    plain.posterior.load_state_dict(mapped.posterior.state_dict())
    p = through_both_phases(mapped, {"left": x[:, :1], "right": x[:, 1:]}, y)
    torch.testing.assert_close(p.probs, through_both_phases(plain, x, y).probs)


def test_float64_follows_the_backbone_or_a_later_cast():
    x, y = blobs()
    bnn = BNN(nn.Linear(4, 8).double(), 8, likelihoods.Categorical(3), 96)
    assert through_both_phases(bnn, x.double(), y).novelty.dtype == torch.float64
    train(bnn.float(), x.double(), y, steps=1)
    assert bnn.predict(x).novelty.dtype == bnn.priors[0].weight_mean.dtype == torch.float32


def test_a_batch_of_one():
    bnn, (x, y) = small_bnn(), blobs()
    bnn.set_priors(priors.TrajectoryPrior(phase_one(bnn, x, y), subsets=(4, 32)), priors.IsotropicPrior())
    assert np.isfinite(train(bnn, x[:1], y[:1])).all()
    assert bnn.predict(x[:1]).probs.shape == (1, 3)


@pytest.mark.parametrize("samples", [None, 7])
def test_predict_gives_one_answer_however_the_inputs_come(samples):
    bnn, (x, y) = small_bnn(batch_norm=True), blobs()
    through_both_phases(bnn, x, y)
    expected, state = bnn.predict(x, samples=samples), torch.get_rng_state()
    dataset = TensorDataset(x, y)
    forms = [x.numpy(), x.double(), x.tolist(), (x, y), dataset, torch.utils.data.Subset(dataset, range(96))]
    answers = [bnn.predict(form, samples=samples, batch_size=7) for form in forms]
    assert torch.equal(torch.get_rng_state(), state)
    for p in [*answers, bnn.predict(DataLoader(dataset, 5), samples=samples)]:
        for name in ("probs", "epistemic", "novelty"):
            torch.testing.assert_close(getattr(p, name), getattr(expected, name), rtol=1e-4, atol=1e-4)


def test_predict_from_many_threads():
    backbone = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout())
    bnn, (x, _) = BNN(backbone, 64, likelihoods.Categorical(3), 96), blobs(2000)
    expected = bnn.predict(x).probs
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(p.probs, expected) for p in pool.map(bnn.predict, [x] * 60))
    assert all(layer.training for layer in backbone.modules())


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x, y: BNN(nn.Identity(), 4, likelihoods.Categorical, 9), TypeError, "must be an instance"),
        (lambda x, y: small_bnn(posterior=guides.Point(3, 8)), TypeError, "a class from guides"),
        (lambda x, y: small_bnn(name=1), ValueError, "name must be a string"),
        (lambda x, y: small_bnn(num_data=0), ValueError, "num_data >= 1"),
        (lambda x, y: small_bnn().set_priors([priors.IsotropicPrior()]), TypeError, "one per argument"),
        (lambda x, y: BNN.from_network(networks.mlp(4, 2), x, likelihoods.Categorical(3), 9), ValueError, "2 outputs"),
        (lambda x, y: BNN(nn.Identity(), 5, likelihoods.Categorical(3), 9).predict(x), ValueError, r"\(96, 4\)"),
        (lambda x, y: small_bnn().predict(x[:0]), ValueError, "no rows"),
        (lambda x, y: small_bnn().predict(x / 0 * 0), ValueError, "NaN"),
        (lambda x, y: small_bnn().predict(x[0]), ValueError, "batch"),
        (lambda x, y: small_bnn().predict(x[:, :3]), RuntimeError, r"\(96, 3\)"),
        (lambda x, y: small_bnn().predict(list(x[:2])), TypeError, "stack"),
        (lambda x, y: small_bnn().predict(x, samples=0), ValueError, "samples"),
        (lambda x, y: small_bnn().calibrate((x, y[:5])), ValueError, "same number of rows"),
        (lambda x, y: small_bnn().calibrate(x), TypeError, "no targets"),
        (lambda x, y: small_bnn().calibrate(iter([(x, y)])), TypeError, "only once"),
        (lambda x, y: train(small_bnn(), x, y[:1]), ValueError, r"shape \(96,\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(*blobs())


def test_the_import_is_light():
    heavy = {"arviz", "matplotlib", "sklearn", "timm", "torchvision", "typer", "xarray"}
    code = f"import sys, pyro_rfvi; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"


def test_predictions_follow_any_change_to_the_scales():
    bnn, (x, _) = small_bnn(), blobs()
    bnn.set_priors(priors.IsotropicPrior())
    bnn.predict(x)
    bnn.posterior.raw_scale.data.fill_(0)
    expected = np.log(2) ** 2 * (bnn.features(x).square().sum(1) + 1)
    torch.testing.assert_close(bnn.predict(x).variance[0, :, 0], expected)
    torch.testing.assert_close(bnn.double().predict(x).variance[0, :, 0], expected.double(), rtol=1e-5, atol=0)


def test_calling_it_is_calling_the_plain_network():
    network, (x, _) = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3)).eval(), blobs()
    bnn, seen = BNN.from_network(network, x, likelihoods.Categorical(3), 96).eval(), []
    bnn.set_priors(priors.IsotropicPrior())
    bnn.register_forward_hook(lambda module, args, f: seen.append(f))
    x.requires_grad_()
    f = bnn(x)
    assert seen[0] is f and torch.equal(bnn.forward(x), f) and torch.equal(bnn(x.detach().numpy()), f)
    torch.testing.assert_close(f, network(x))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (f, network(x))))
    assert not torch.equal(bnn.train()(x), f)


@pytest.mark.parametrize("noise", ["learned", "input"])
def test_calling_a_regression_gives_its_mean_in_the_targets_units(noise):
    bnn, (x, y) = small_bnn(likelihoods.Gaussian(noise=noise)), curve()
    bnn.likelihood.standardize(500 + 30 * y)
    torch.testing.assert_close(bnn(x), bnn.predict(x).mean[:, None])


@pytest.mark.parametrize("training", [False, True])
def test_gradients_through_a_call_expire_the_calibration_only_in_training(training):
    bnn, (x, y) = small_bnn(), blobs()
    bnn.calibrate((x, y)).train(training)(x).sum().backward()
    assert bool(bnn.calibration.fresh) != training


@pytest.mark.parametrize("write", ['r["evidence"] = True', "r.update(columns=None)", 'r |= {"input_shape": None}'])
def test_the_recipe_is_read_only_and_its_error_names_the_arguments(write):
    bnn = small_bnn()
    bnn.add_to_recipe({"columns": ["a"]})
    with pytest.raises(TypeError, match=r"discriminant=True.*expect_inputs"):
        exec(write, {"r": bnn.recipe})
    bnn.recipe["columns"].append("b")
    assert copy.deepcopy(bnn.recipe) == bnn.recipe == {"columns": ["a"]}


def test_the_recipe_goes_into_a_users_checkpoint(tmp_path):
    bnn = small_bnn()
    bnn.add_to_recipe({"columns": ["a"]})
    torch.save(bnn.recipe, tmp_path / "recipe.pt")
    assert torch.load(tmp_path / "recipe.pt", weights_only=True) == {"columns": ["a"]}


def test_the_channel_statistics_follow_a_backbone_that_is_swapped_for_a_copy(tmp_path):
    backbone = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Tanh(), nn.Conv2d(3, 2, 1), nn.Flatten())
    bnn, x = BNN(backbone, 8, likelihoods.Categorical(2), 40), torch.randn(40, 1, 2, 2)
    expected = bnn.calibrate((x, torch.arange(40) % 2)).predict(x).novelty
    bnn.backbone = nn.Sequential(nn.Identity(), copy.deepcopy(backbone))
    rfvi.save(bnn, tmp_path / "model.safetensors")
    for model in (bnn, rfvi.load(tmp_path / "model.safetensors")):
        assert torch.equal(model.predict(x).novelty, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_lowers_the_backbone_alone(dtype):
    bnn, (x, y) = small_bnn(likelihoods.Gaussian()), curve()
    bnn.likelihood.standardize(5000 + 900 * y)
    expected = through_both_phases(bnn, x, 5000 + 900 * y)
    kept = {name: value.clone() for name, value in bnn.state_dict().items() if not name.startswith("backbone")}
    p = bnn.to(dtype).predict(x)
    assert bnn.backbone[0].weight.dtype == dtype and bnn.priors[0].weight_mean.dtype == torch.float32
    torch.testing.assert_close({name: bnn.state_dict()[name] for name in kept}, kept, rtol=0, atol=0)
    torch.testing.assert_close((p.mean, p.std, bnn(x)[:, 0]), (expected.mean, expected.std, p.mean), rtol=0.02, atol=0)


def test_sngp_from_a_network_takes_its_features():
    network, (x, y) = networks.mlp(4, 3, hidden=(8,)), blobs()
    sngp = SNGP.from_network(network, x, likelihoods.Categorical(3), 96, num_random_features=64)
    torch.testing.assert_close(sngp.backbone.backbone(x), network[:-1](x))
    train(sngp, x, y, steps=20)
    assert (sngp.fit_precision((x, y)).predict(x).label == y).float().mean() > 0.9


def test_a_reference_network_may_have_an_attribute_named_posterior():
    network, x = networks.mlp(4, 3, hidden=(8,)).eval(), blobs()[0]
    network.posterior = "of its own"
    torch.testing.assert_close(priors.LinearizedPrior(network).reference(x)[0].float(), network(x).detach())
