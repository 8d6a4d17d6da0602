"""`predictor()` gives `predict`'s answers: as it is, through `torch.export`, and through ONNX."""

import io

import onnxruntime
import pytest
import torch
from torch import nn

from pyro_rfvi import BNN, Ensemble, fit, guides, likelihoods, networks, priors
from pyro_rfvi.models import SNGP
from tests.toys import blobs, curve, small_bnn, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # the exporter's own
BATCH = ({0: torch.export.Dim("batch")},)


def trained(likelihood, x, y, **options):
    bnn = small_bnn(likelihood, batch_norm=True, **options)
    if isinstance(likelihood, likelihoods.Gaussian):
        likelihood.standardize(y)
    bnn.set_priors(priors.WeightPrior())
    train(bnn, x, y, 3, lr=0.5)
    return bnn.calibrate((x, y))


def images():
    x, y = 100 * torch.rand(48, 2, 6, 6), torch.arange(48) % 3
    network = nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 4, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16, 3)),
    )
    return fit(network, (x, y), epochs=5, validation=0.25, device="cpu", seed=0, progress=False), x


def ensemble():
    x, y = curve()
    y = 1e9 + y.double()
    return Ensemble(trained(likelihoods.Gaussian(), x, y) for _ in range(2)).calibrate((x, y)), x


def labels():
    x, y = curve()
    y = torch.stack([y > 0, y > 1], 1).float()
    return trained(likelihoods.Bernoulli(2), x, y, posterior=guides.Correlated), x


def heavy_tails():
    x, y = curve()
    return trained(likelihoods.StudentT(2, "input"), x, torch.stack([y, -y], 1), posterior=guides.Point), x


def counts():
    x, y = curve()
    return trained(likelihoods.Poisson(), x / 10, y.exp().round()), x / 10


def uncalibrated():
    return small_bnn(), blobs()[0]


def expected(model, x):
    p = model.predict(x)
    return (p.probs, p.novelty) if model.likelihood.is_discrete else (p.mean, p.std, p.novelty)


def assert_close(found, wanted):
    found, wanted = ([torch.as_tensor(value) for value in values] for values in (found, wanted))
    torch.testing.assert_close(found[0] - wanted[0], torch.zeros_like(wanted[0]), rtol=0, atol=1e-4)
    torch.testing.assert_close(found[1:], wanted[1:], rtol=1e-4, atol=1e-5)


def through_onnx(program, names):
    onnx = torch.onnx.export(program, output_names=names, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx.model_proto.SerializeToString(), options)
    return lambda x: session.run(names, {"x": x.numpy()})


@pytest.mark.parametrize("build", [images, ensemble, labels, heavy_tails, counts, uncalibrated])
def test_exports_agree_with_predict_at_any_batch_size(build):
    model, x = build()
    predictor = model.predictor()
    program = torch.export.export(predictor, (x[:4],), dynamic_shapes=BATCH)
    exports = [program.module()]
    if build in (images, ensemble):  # each conversion takes seconds
        exports.append(through_onnx(program, predictor.output_names))
    for size in (1, 2, 37):
        batch = x[-size:]
        torch.testing.assert_close(predictor(batch), expected(model, batch), rtol=0, atol=0)
        for export in exports:
            assert_close(export(batch), expected(model, batch))


def test_it_is_a_snapshot_that_holds_nothing_of_pyro():
    x, y = blobs()
    bnn = trained(likelihoods.Categorical(3), x, y)
    random_state, before = torch.get_rng_state(), expected(bnn, x)
    predictor = bnn.predictor()
    assert torch.equal(torch.get_rng_state(), random_state) and bnn.training
    train(bnn, x, y, 2)
    torch.testing.assert_close(predictor.train()(x), before, rtol=0, atol=0)
    torch.testing.assert_close(bnn.predictor()(x), expected(bnn, x), rtol=0, atol=0)  # with its calibration stale
    assert not any(output.requires_grad for output in predictor(x))
    torch.save(predictor, file := io.BytesIO())
    assert b"pyro." not in file.getvalue()
    assert not any(base.__module__.startswith("pyro.") for part in predictor.modules() for base in type(part).mro())


def test_it_checks_its_inputs_as_predict_does():
    predictor = fit(networks.mlp(4, 3), blobs(), epochs=2, progress=False).predictor()
    with pytest.raises(ValueError, match="not finite"):
        predictor(torch.full((2, 4), torch.nan))
    with pytest.raises(ValueError, match="shape"):
        predictor(torch.zeros(2, 5))


def test_models_that_predict_in_their_own_way_are_refused():
    sngp = SNGP(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 8, num_random_features=4)
    own = type("Own", (BNN,), {})(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 8)
    for model in (sngp, Ensemble([own])):
        with pytest.raises(TypeError, match="own way"):
            model.predictor()
