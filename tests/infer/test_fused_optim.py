"""FusedOptim against Pyro's own optimisers and against steps worked out by hand."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from pyro_rfvi import FusedOptim, priors
from tests.toys import blobs, small_bnn


def descend(optim, parameters, slopes, steps=1):
    """Steps on a loss whose gradients are the `slopes`."""
    for _ in range(steps):
        sum(slope * parameter for slope, parameter in zip(slopes, parameters, strict=True)).backward()
        optim(parameters)
    return [parameter.item() for parameter in parameters]


def scalars():
    return [nn.Parameter(torch.zeros(())) for _ in range(2)]


def test_it_takes_the_steps_of_pyros_adam_through_both_phases():
    stock, (x, y) = small_bnn().double(), blobs()
    fused = copy.deepcopy(stock)
    optims = pyro.optim.Adam({"lr": 0.02}), FusedOptim(Adam(fused.parameters(), 0.02, fused=True))
    for bnn, optim in zip((stock, fused), optims, strict=True):
        torch.manual_seed(0)
        svi = SVI(bnn.model, bnn.guide, optim, TraceMeanField_ELBO())
        for step in range(6):
            if step == 3:
                bnn.set_priors(priors.WeightPrior())
            svi.step(x, y)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    assert all(parameter.grad is None for parameter in fused.parameters())


def test_each_group_follows_the_schedule_from_its_own_rate():
    a, b = scalars()
    sgd = SGD([{"params": [a]}, {"params": [b], "lr": 10.0}], lr=1.0)
    assert descend(FusedOptim(sgd, ExponentialLR(sgd, 0.5)), [a, b], [1, 1], steps=3) == [-1.75, -17.5]


@pytest.mark.parametrize(("bound", "expected"), [(1.0, [-0.6, -0.8]), (6.0, [-3, -4])])
def test_clipping_bounds_all_the_gradients_together(bound, expected):
    a, b = scalars()
    assert descend(FusedOptim(SGD([a], lr=1.0), clip_norm=bound), [a, b], [3, 4]) == pytest.approx(expected, rel=1e-5)


def with_an_autoguide():
    """A fresh optimiser that holds a weight of the model, and has yet to meet the guide's two parameters."""
    pyro.clear_param_store()
    linear = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(linear.weight)

    def model():
        pyro.module("linear", linear)
        pyro.sample("a", dist.Normal(3 + linear.weight.sum(), 1.0))
        pyro.sample("b", dist.Normal(-2.0, 0.1))

    guide = AutoDelta(model, init_loc_fn=lambda site: torch.zeros(()))
    guide()
    adam = Adam(linear.parameters(), 0.2)
    optim = FusedOptim(adam, ExponentialLR(adam, 0.99))
    return SVI(model, guide, optim, Trace_ELBO()), nn.ModuleList([linear, guide])


def test_an_autoguides_parameters_join_and_are_trained():
    svi, (linear, guide) = with_an_autoguide()
    for _ in range(120):
        svi.step()
    assert [linear.weight.item(), guide.a.item(), guide.b.item()] == pytest.approx([-1.5, 1.5, -2], abs=0.02)


def test_a_saved_state_resumes_the_same_run(tmp_path):
    svi, parts = with_an_autoguide()
    for _ in range(4):
        svi.step()
    svi.optim.save(tmp_path / "optim.pt")
    values = [parameter.detach().clone() for parameter in parts.parameters()]
    expected = [svi.step() for _ in range(4)]

    svi, parts = with_an_autoguide()
    for parameter, value in zip(parts.parameters(), values, strict=True):
        parameter.data.copy_(value)
    svi.optim.load(tmp_path / "optim.pt")
    assert len(svi.optim.get_state()["optimizer"]["state"]) == 3
    assert [svi.step() for _ in range(4)] == expected


def test_a_state_is_copied_rather_than_shared():
    first, second = scalars(), scalars()
    one, other = (FusedOptim(SGD(parameters, lr=1.0, momentum=0.5)) for parameters in (first, second))
    descend(one, first, [1, 2])
    other.set_state(one.get_state())
    descend(one, first, [100, 100])
    assert descend(other, second, [1, 2]) == [-1.5, -3]


def test_mistakes_are_named():
    sgd = SGD(scalars(), lr=1.0)
    with pytest.raises(TypeError, match="torch optimiser"):
        FusedOptim(pyro.optim.Adam({}))
    with pytest.raises(TypeError, match="needs a metric"):
        FusedOptim(sgd, ReduceLROnPlateau(sgd))
    with pytest.raises(ValueError, match="clip_norm"):
        FusedOptim(sgd, clip_norm=0)
