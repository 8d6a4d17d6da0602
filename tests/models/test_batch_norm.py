"""Context inputs under BatchNorm, against autograd through the formula."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from pyro_rfvi.models.batch_norm import TrainingRowsOnly


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("layer", "shape"), [(nn.BatchNorm1d, (9, 3)), (nn.BatchNorm2d, (9, 3, 4, 5))])
def test_context_rows_get_the_training_rows_statistics_and_their_gradients(layer, shape, affine):
    norm = layer(3, affine=affine).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    plain, x = copy.deepcopy(norm), (1 + 2 * torch.randn(shape).double()).requires_grad_()
    with TrainingRowsOnly(6, 9):
        ours = norm(x)
    plain(x[:6])
    torch.testing.assert_close(norm.state_dict(), plain.state_dict())

    variance, mean = torch.var_mean(x[:6], [0, *range(2, x.ndim)], correction=0, keepdim=True)
    expected = (x - mean) / (variance + norm.eps).sqrt()
    if affine:
        expected = expected * norm.weight.view_as(mean) + norm.bias.view_as(mean)
    gradients = partial(torch.autograd.grad, inputs=[x, *norm.parameters()], grad_outputs=torch.randn_like(x))
    torch.testing.assert_close((ours, gradients(ours)), (expected, gradients(expected)))
