"""Gradient checkpointing changes no gradient."""

import copy

import pytest
import timm
import torch
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, contexts, likelihoods, priors
from pyro_rfvi.models import AllLayersBNN

X, Y = torch.randn(12, 2, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3


class Blocks(nn.Module):
    """Two blocks that share a convolution, and use a weight outside any layer."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.stem, shared, self.gain = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 1), nn.Parameter(torch.ones(4, 1, 1))
        self.blocks = nn.ModuleList(
            nn.Sequential(shared, nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Tanh()) for _ in range(2)
        )

    def block(self, index, x):
        return self.blocks[index](x * self.gain)

    def forward(self, x):
        x = self.stem(x)
        for index in range(2):
            plain = self.reentrant is None or not self.training
            x = self.block(index, x) if plain else checkpoint(self.block, index, x, use_reentrant=self.reentrant)
        return x.mean((2, 3))


def with_context(backbone, size=5, **options):
    bnn = BNN(backbone, 4, likelihoods.Categorical(3), 12, **options)
    bnn.set_priors(priors.IsotropicPrior(contexts.Box(-9.0, 9.0, size=size), kl_weight=1.0))
    return bnn


def elbo(bnn, particles=1):
    return TraceMeanField_ELBO(particles).differentiable_loss(bnn.model, bnn.guide, X, Y)


def assert_same_gradients(model, loss, reentrant, through_grad=False):
    results = []
    for setting in (None, reentrant):
        variant = copy.deepcopy(model)
        for part in variant.modules():
            part.reentrant = setting
        weights = list(variant.parameters())
        torch.manual_seed(0)
        if through_grad:
            results.append(torch.autograd.grad(loss(variant), weights))
        else:
            loss(variant).backward()
            results.append([weight.grad for weight in weights])
        assert_untouched(variant, weights)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def assert_untouched(model, weights):
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize(("reentrant", "through_grad"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("weight_noise", [0.0, 0.3])
@pytest.mark.parametrize("particles", [1, 2])
def test_with_a_context_and_weight_noise(reentrant, through_grad, weight_noise, particles):
    bnn = with_context(Blocks(), weight_noise=weight_noise)
    assert_same_gradients(bnn, lambda bnn: elbo(bnn, particles), reentrant, through_grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_pass_of_a_shared_backbone_keeps_its_own_conditions(reentrant):
    backbone = Blocks()
    pair = nn.ModuleList([with_context(backbone, 3, weight_noise=0.3), with_context(backbone, 20)])

    def loss(pair):
        return pair[0].backbone(X).square().sum() + elbo(pair[0]) + pair[1](X).square().sum() + elbo(pair[1])

    assert_same_gradients(pair, loss, reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_draws_of_all_the_weights(reentrant):
    bnn = AllLayersBNN(Blocks(), 4, likelihoods.Categorical(3), 12)
    bnn.all_layers.raw_scale.data.fill_(-1)
    assert_same_gradients(bnn, elbo, reentrant)


def test_a_backward_pass_that_fails_leaves_the_network_as_it_was():
    bnn = with_context(Blocks(), weight_noise=0.3)
    weights = list(bnn.parameters())
    bnn.backbone.gain.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        elbo(bnn).backward()
    assert_untouched(bnn, weights)


@pytest.mark.parametrize("method", ["tfvi-isotropic", "fseb-vi"])
def test_fit_on_timm_learns_the_same_weights(method):
    network, x = timm.create_model("test_resnet", num_classes=3), torch.randn(12, 3, 16, 16)
    options = {"method": method, "epochs": 2, "optimizer": "sgd", "lr": 1e-3, "validation": (x + 0.1, Y), "seed": 0}
    options |= {"progress": False, "device": "cpu", "precision": "float32"}
    plain = rfvi.fit(network, (x, Y), **options)
    network.set_grad_checkpointing(True)
    bnn = rfvi.fit(network, (x, Y), **options)
    torch.testing.assert_close(list(bnn.parameters()), list(plain.parameters()))
    assert bnn.raw_prediction(x, True).channel_stats.shape == plain.raw_prediction(x, True).channel_stats.shape
