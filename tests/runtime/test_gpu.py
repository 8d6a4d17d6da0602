"""What only a GPU can show. Each test also names the CPU, so that its own logic is checked everywhere."""

import copy
import warnings

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, TraceMeanField_ELBO

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, FusedOptim, RecordedELBO, contexts, guides, likelihoods, networks, priors
from tests.toys import blobs, phase_one, small_bnn

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def images(size=96, seed=0):
    x, y = blobs(size, width=64, seed=seed)
    return x.view(-1, 1, 8, 8), y


def cnn():
    return networks.small_cnn(3, image_size=8)


@DEVICES
def test_loss_gradients_and_predictions_agree_with_the_cpu(device):
    here, (x, y) = small_bnn(batch_norm=True, posterior=guides.Point).double(), blobs()
    here.set_priors(priors.TrajectoryPrior(phase_one(here, x, y), top_k=2, relative=True), priors.WeightPrior())
    there = copy.deepcopy(here).to(device)
    results = []
    for bnn in (here, there):
        loss = TraceMeanField_ELBO()(bnn.model, bnn.guide)(x, y)
        gradients = torch.autograd.grad(loss, list(bnn.parameters()))
        p = bnn.calibrate(blobs(seed=1)).predict(x)
        results.append([loss, *gradients, p.probs, p.novelty, p.sets(0.8)])
    assert all(value.device.type == device for value in results[1])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-6, atol=1e-8)


@DEVICES
@pytest.mark.parametrize("method", ["rfvi", "tfvi-linearized"])
def test_fit_in_bfloat16(device, method):
    options = {"method": method, "precision": "bfloat16", "device": device, "progress": False, "seed": 0}
    bnn = rfvi.fit(cnn(), images(), epochs=6, **options)
    assert bnn.predict(images()[0]).probs.dtype == torch.float32
    assert rfvi.evaluate(bnn, images(seed=1))["accuracy"] > 0.9


@DEVICES
def test_a_state_dict_moves_between_devices(device, tmp_path):
    x, _ = images()
    for source, target in [(device, "cpu"), ("cpu", device)]:
        fitted = rfvi.fit(cnn(), images(), epochs=2, device=source, progress=False)
        torch.save(fitted.state_dict(), tmp_path / "model.pt")
        loaded = BNN.from_network(cnn(), x, likelihoods.Categorical(3), 96).to(target)
        loaded.load_state_dict(torch.load(tmp_path / "model.pt", map_location=target))
        for name in ("probs", "novelty"):  # a GPU may convolve in TF32
            got, expected = (getattr(bnn.predict(x), name).cpu() for bnn in (loaded, fitted))
            torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)


class Reads(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the operations that need a tensor's values on the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)) and (
            func is not torch.ops.aten.index.Tensor or any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        return func(*args, **(kwargs or {}))


@DEVICES
@pytest.mark.parametrize("recorded", [False, True])
def test_a_step_reads_back_only_the_loss(device, recorded):
    x, y = (tensor.to(device) for tensor in images())
    bnn = BNN.from_network(cnn().to(device), x, likelihoods.Categorical(3), 96)
    options = {"context": contexts.Adversarial((0.05, 0.1)), "relative": True, "top_k": 2, "subsets": (4, 32)}
    on_inputs = priors.IsotropicPrior(contexts.Box() if recorded else contexts.Corrupted())
    bnn.set_priors(priors.TrajectoryPrior(phase_one(bnn, x, y, steps=1), **options), on_inputs)
    optim = FusedOptim(torch.optim.AdamW(bnn.parameters(), fused=True), clip_norm=1.0)
    svi = SVI(bnn.model, bnn.guide, optim, RecordedELBO(bnn) if recorded else TraceMeanField_ELBO())
    with pyro.validation_enabled(False), poutine.scale(scale=1 / 96):
        svi.step(x, y)
        with Reads() as reads:
            svi.step(x, y)
        assert reads.count == 1
        if device == "cuda":
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    svi.step(x, y)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
