"""Every entry point under CUDA's and MPS's rules, on the stand-in of `fake_device`."""

import copy
import math
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pytest
import timm
import torch
from PIL import Image
from pyro.infer import Predictive, TraceMeanField_ELBO
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from typer.testing import CliRunner

import pyro_rfvi as rfvi
from pyro_rfvi import baselines, contexts, guides, likelihoods, networks, plots, priors
from pyro_rfvi.cli import app
from pyro_rfvi.runtime import distributed
from pyro_rfvi.training import hardware, prepare
from pyro_rfvi.training.recipes import RECIPES
from tests.fake_device import FakeDevice
from tests.toys import blobs, phase_one, small_bnn, train

X, Y = blobs(90, width=16)
IMAGES, AMOUNTS = X.view(-1, 1, 4, 4), 100 + 20 * X[:, 0]
OPTIONS = {"epochs": 3, "batch_size": 45, "validation": 0.3, "seed": 0}


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    with FakeDevice(request.param):
        yield request.param


@pytest.fixture
def mps():
    with FakeDevice("mps"):
        yield


def mlp(outputs=3):
    return networks.mlp(16, outputs, hidden=(8,))


def cnn():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))


def fit(network, data, train=rfvi.fit, **options):
    return train(network, data, progress=False, **OPTIONS | options)


def check(model, x, y, gpu):
    """The model is on the GPU, and scores there as its copy does on the CPU."""
    p = model.predict(x)
    assert p.novelty.device.type == p.log_prob(y).device.type == gpu
    scores, expected = (rfvi.evaluate(m, (x[:9], y[:9])) for m in (model, copy.deepcopy(model).cpu()))
    assert all(map(math.isfinite, scores.values())) and scores == pytest.approx(expected, rel=1e-3, abs=1e-3)


# The stand-in itself


def test_the_stand_in_refuses_what_a_gpu_would(gpu):
    there = X.to(gpu)
    assert (there[Y] * torch.tensor(2.0)).device == nn.Linear(2, 2).to(gpu).weight.device == torch.device(gpu, 0)
    assert torch.equal((there + there).cpu(), X + X) and X.is_cpu
    for mistake in (lambda: there + X, lambda: torch.cat([X, there]), lambda: X[Y.to(gpu)], lambda: mlp()(there)):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(RuntimeError, match="for generator"):
        torch.randn(3, device=gpu, generator=torch.Generator())
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.double(),
        lambda x: x.to("cpu", torch.float64),
        lambda x: x.cpu().double().to("mps"),
        lambda x: x.sum().add(torch.ones((), dtype=torch.float64)),
        lambda x: X.double().copy_(x),
        lambda x: X.double().requires_grad_().to(x),
        lambda x: torch.zeros(3, dtype=torch.float64, device="mps"),
    ],
)
def test_the_stand_in_has_no_float64_on_mps(mps, mistake):
    assert X.to("mps").cpu().double().to("mps", torch.float32).is_mps
    with pytest.raises(TypeError, match="float64"):
        mistake(X.to("mps"))


# Choosing the device


def test_a_network_stays_on_its_gpu():
    with FakeDevice("cuda", count=2):
        bnn = fit(mlp().to("cuda:1"), (X, Y))
        assert bnn.predict(X).probs.device == torch.device("cuda:1")
        assert prepare(mlp().to("cuda:1"), (X, Y), device="cuda").bnn.posterior.loc.device == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("local_rank", "chosen", "network", "expected"),
    [("1", 0, "cpu", 1), ("1", 0, "cuda:0", 1), (None, 0, "cpu", 2), ("1", 3, "cpu", 3), ("1", 0, "cuda:3", 3)],
)
def test_a_rank_takes_its_own_gpu_in_a_group_that_the_script_joined(monkeypatch, local_rank, chosen, network, expected):
    monkeypatch.setattr("os.environ", {} if local_rank is None else {"LOCAL_RANK": local_rank})
    monkeypatch.setattr(distributed, "world_size", lambda: 8)
    monkeypatch.setattr(distributed, "rank", lambda: 6)
    with FakeDevice("cuda", count=4):
        torch.cuda.set_device(chosen)
        distributed.join()
        assert hardware.choose_device(None, X.to(network)) == torch.device("cuda", expected)


def test_a_gpu_without_kernels_is_passed_over():
    with FakeDevice("cuda", has_kernels=False):
        with pytest.warns(UserWarning, match="Training on the CPU.*no kernel image"):
            assert fit(mlp(), (X, Y)).predict(X).probs.is_cpu
        with pytest.raises(ValueError, match="no kernel image"):
            fit(mlp(), (X, Y), device="cuda")


@pytest.mark.parametrize("device", ["gpu", "cuda:2", "meta", 1.5])
def test_a_bad_device_is_refused_with_the_choices(device):
    with FakeDevice("cuda", count=2), pytest.raises(ValueError, match=f'cannot compute on device={device!r}.*"cpu"'):
        fit(mlp(), (X, Y), device=device)


@pytest.mark.parametrize(("network", "y"), [(mlp().double(), Y), (mlp(1), 1e9 + AMOUNTS.double())])
def test_what_needs_float64_stays_off_mps(mps, network, y):
    assert fit(network, (X, y)).predict(X).loc.dtype == torch.float64
    with pytest.raises(ValueError, match=r'float64.*device="cpu"'):
        fit(network, (X, y), device="mps")


def test_a_regressor_moves_to_mps_unless_its_targets_need_float64(mps):
    near, far = (fit(mlp(1), (X, shift + X[:, 0].double()), device="cpu") for shift in (2e4, 1e9))
    expected, state = near.predict(X).mean, copy.deepcopy(near.state_dict())
    near.to("mps").load_state_dict(state)
    torch.testing.assert_close(near.predict(X).mean.cpu().double(), expected, rtol=0, atol=4e-3)
    for move in (lambda: near.load_state_dict(far.state_dict()), lambda: far.to("mps")):
        with pytest.raises(ValueError, match="keep the model on the CPU"):
            move()


# Fitting


@pytest.mark.parametrize("method", RECIPES)
def test_every_method(gpu, method):
    network, x = (mlp(), X) if method == "tfvi-gp" else (cnn(), IMAGES)
    check(fit(network, (x, Y), method=method), x, Y, gpu)


class Halving(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 2)


DATASET = Subset(TensorDataset(IMAGES, Y), range(90))
FITS = {
    "bfloat16": lambda: fit(cnn(), (IMAGES, Y), precision="bfloat16", augment=contexts.corruptions.crop_and_flip),
    "loader": lambda: fit(cnn(), DataLoader(DATASET, 32, shuffle=True), accumulate=2, clip_norm=1.0),
    "stream": lambda: fit(
        cnn(), [(IMAGES[:30], Y[:30]), (IMAGES[30:60], Y[30:60])], validation=(IMAGES[60:], Y[60:]), optimizer="sgd"
    ),
    "frozen": lambda: fit(cnn(), DATASET, freeze_backbone=True),
    "class weights": lambda: fit(cnn(), (IMAGES, Y), class_weight=np.array([1.0, 2.0, 3.0])),
    "groups": lambda: fit(cnn(), (IMAGES, Y), groups=np.arange(90) // 2, sample_weight=np.linspace(1, 2, 90)),
    "ordered": lambda: fit(cnn(), (IMAGES, Y), ordered=True, freeze_backbone=True, sample_weight=np.linspace(1, 2, 90)),
    "own scaling": lambda: fit(Halving(nn.Flatten(), *mlp()), (IMAGES, Y)),
    "ensemble": lambda: fit(cnn(), (IMAGES, Y), rfvi.fit_ensemble, members=2),
    "sngp": lambda: fit(nn.Sequential(nn.Flatten(), *mlp()), (IMAGES, Y), baselines.sngp),
    "weight space": lambda: fit(cnn(), (IMAGES, Y), baselines.weight_space_vi),
    "swag": lambda: baselines.swag(prepare(cnn(), (IMAGES, Y), method="map", **OPTIONS).run(until=2), rank=2, draws=2),
}


@pytest.mark.parametrize("name", FITS)
def test_every_way_to_fit(gpu, name):
    check(FITS[name](), IMAGES, Y, gpu)


def test_data_that_are_on_the_gpu_already(gpu):
    x, y = (100 * X).to(gpu), Y.to(gpu)
    bnn = fit(mlp().to(gpu), (x[:60], y[:60]), validation=(x[60:], y[60:]), class_weight="balanced")
    check(bnn.calibrate((x[60:], y[60:]), familiar=(x, y)), x, y, gpu)
    assert rfvi.to_arviz(bnn, x[:4], y[:4], draws=2).observed_data["y"].values.tolist() == Y[:4].tolist()


def test_folds_with_groups_and_weights_on_the_gpu(gpu):
    rows = {"groups": torch.arange(90, device=gpu) // 2, "sample_weight": torch.linspace(1, 2, 90, device=gpu)}
    ensemble = fit(mlp(1), (X, AMOUNTS.double()), rfvi.fit_ensemble, members=2, folds=True, validation=None, **rows)
    check(ensemble, X, AMOUNTS, gpu)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, 16), mlp(1)

    def forward(self, tokens, numbers):
        return self.head(self.embedding(tokens) + numbers)


def test_a_loader_of_mappings_in_float64(gpu):
    x, y = {"tokens": Y, "numbers": X.double()}, AMOUNTS.double()
    rows = [({name: values[row] for name, values in x.items()}, y[row]) for row in range(90)]
    bnn = fit(Tokens(), DataLoader(rows, 45))
    assert rfvi.evaluate(bnn, DataLoader(rows, 45)) == pytest.approx(rfvi.evaluate(bnn.cpu(), (x, y)), rel=1e-4)


def test_resuming(gpu, tmp_path):
    prepare(cnn(), (IMAGES, Y), method="rfvi", **OPTIONS | {"epochs": 6}).resume(tmp_path).run(until=5)
    check(fit(cnn(), (IMAGES, Y), method="rfvi", epochs=6, checkpoint=tmp_path), IMAGES, Y, gpu)


def test_bad_values_get_their_own_errors(gpu):
    spoiled = X.clone().index_fill_(0, torch.tensor(7), torch.nan)
    with pytest.raises(ValueError, match="hold nan in row 7"):
        small_bnn(width=16).to(gpu).predict(spoiled.to(gpu))
    with pytest.raises(ValueError, match="NaN or infinite values, the first in row 7"):
        fit(mlp(1), (X.to(gpu), spoiled[:, 0].to(gpu)))
    with pytest.raises(ValueError, match="unscaled values"):
        fit(Halving(*mlp()), (1000 * X, Y))


# Every likelihood, through every use of a fitted model

TASKS = {
    "classes": (likelihoods.Categorical(3), Y),
    "labels": (likelihoods.Bernoulli(2), (X[:, :2] > 0).double()),
    "2000 ± 1": (likelihoods.Gaussian(), 2000 + X[:, 0].double() / X[:, 0].std()),
    "heavy tails": (likelihoods.StudentT(2, noise="input"), X[:, :2].double()),
    "counts": (likelihoods.Poisson(), Y.double()),
}


def summaries(p, y):
    common = [p.log_prob(y), p.epistemic, p.aleatoric, p.novelty, p.is_novel(0.2)]
    if hasattr(p, "probs"):
        return [*common, p.probs, p.label, p.entropy, p.sets(0.8)]
    return [*common, p.mean, p.std, *p.interval(0.8), p.crps(y)]


@pytest.mark.parametrize("task", TASKS)
def test_every_likelihood_and_every_use(gpu, task, tmp_path):
    likelihood, x, y = TASKS[task][0], X.double().numpy(), TASKS[task][1].numpy()
    bnn = fit(mlp(likelihood.num_outputs), (x, y), likelihood=likelihood)
    bnn.calibrate((x[:30], y[:30]), familiar=(x[20:], y[20:]), sample_weight=np.linspace(1, 2, 30))
    x, y = x[:6], y[:6]
    p = bnn.predict(x)
    rfvi.save(bnn, tmp_path / "model")
    loaded = rfvi.load(tmp_path / "model")
    for got, expected in zip(summaries(p, y), summaries(loaded.predict(x), y), strict=True):
        assert got.device.type == gpu
        torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-3, check_dtype=False)
    assert torch.equal(loaded.to(gpu).predictor()(X[:6])[-1], p.novelty)
    assert bnn.predict(x, samples=2).to("cpu").log_prob(y).isfinite().all()
    assert rfvi.evaluate(bnn, (x, y), ood={"far": x + 50})["auroc_far"] > 0.5
    assert Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x)["y"].device.type == gpu
    draws = rfvi.to_arviz(bnn, x, y, priors.IsotropicPrior(), draws=2)
    assert np.isfinite(draws.log_likelihood["y"]).all()

    ax = plt.Figure().add_subplot()
    plots.reliability(p, y, bins=2, ax=ax)
    plots.novelty(p, rate=0.2, bins=2, ax=ax)
    (plots.accuracy_coverage if likelihood.is_discrete else plots.errors)(p, y, ax=ax)
    plots.functions(bnn, x, along=X[:6, 0].to(gpu), draws=2, ax=ax)
    assert ax.lines


# A loop of one's own

PRIORS = {
    "adversarial": lambda bnn, path: priors.TrajectoryPrior(path, contexts.Adversarial((0.05, 0.1)), subsets=(2, 8)),
    "noise": lambda bnn, path: priors.TrajectoryPrior(path, contexts.Noise(), relative=True),
    "external": lambda bnn, path: priors.IsotropicPrior(contexts.External(X.double().numpy(), 0.5)),
    "box": lambda bnn, path: priors.LinearizedPrior(bnn, contexts.Box(np.zeros(16), np.ones(16)), 0.1, relative=True),
    "empirical bayes": lambda bnn, path: priors.EmpiricalBayesPrior(bnn, contexts.Redrawn()),
    "gp": lambda bnn, path: priors.GPPrior.fit(X, AMOUNTS / 100, max_rows=9, steps=1),
    "weights": lambda bnn, path: priors.WeightPrior(),
}


@pytest.mark.parametrize("name", PRIORS)
def test_an_svi_loop(gpu, name):
    bnn = small_bnn(likelihoods.Gaussian(), width=16, posterior=guides.Correlated).to(gpu)
    bnn.likelihood.standardize(y := AMOUNTS.double())
    bnn.set_priors(PRIORS[name](bnn, phase_one(bnn, X, y, steps=1)))
    assert math.isfinite(train(bnn, X, y, steps=1)[0])
    check(bnn, X, y, gpu)
    assert rfvi.function_draws(bnn, X[:4], bnn.priors[0], draws=2).isfinite().all()


@pytest.mark.parametrize("prior", [priors.LinearizedPrior, priors.EmpiricalBayesPrior])
def test_a_joint_prior_has_the_same_gradients_without_float64(mps, prior):
    """There are more points than features, so the posterior's covariance is singular but for its jitter."""
    here = small_bnn(width=16)
    here.set_priors(prior(small_bnn(width=16), contexts.Batch()))
    results = []
    for bnn in (here, copy.deepcopy(here).to("mps")):
        pyro.set_rng_seed(0)
        pyro.clear_param_store()
        loss = TraceMeanField_ELBO()(bnn.model, bnn.guide)(X, Y)
        loss.backward()
        results.append([loss, *(weight.grad for weight in bnn.parameters())])
    assert results[1][0].is_mps
    for expected, got in zip(*results, strict=True):
        assert (got.cpu() - expected).norm() < 1e-3 * expected.norm()


# The estimators and the command line


@pytest.mark.parametrize(("kind", "y"), [("RFVIClassifier", Y), ("RFVIRegressor", AMOUNTS)])
def test_estimators(gpu, kind, y):
    estimator = getattr(rfvi, kind)(members=2, hidden=(8,), epochs=5, random_state=0)
    estimator.fit(X.numpy(), y.numpy())
    assert np.array_equal(pickle.loads(pickle.dumps(estimator)).predict(X.numpy()), estimator.predict(X.numpy()))


def command(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_the_command_line(gpu, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *args, **options: create(*args, **options | {"pretrained": False}))
    monkeypatch.chdir(tmp_path)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(16, 8, 8, 3), dtype=np.uint8)):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{number % 2}/{number}.png")
    fitted = command("fit", "images", "--network", "test_vit.r160_in1k", "--epochs", "5", "--out", "model")
    assert f"Device: {gpu}" in fitted.stderr
    assert f"Device: {gpu}" in command("report", "model", "images", "--out", "report.html", "--device", gpu).stderr
    for device in (gpu, "cpu"):
        command("predict", "model", "images", "--out", f"{device}.csv", "--device", device)
    pd.testing.assert_frame_equal(pd.read_csv(f"{gpu}.csv"), pd.read_csv("cpu.csv"), atol=1e-3)
