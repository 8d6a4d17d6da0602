"""Several small networks as one, with a leading member dimension E on every tensor, so that they step together."""

import copy
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...contexts import Points
from ...data import Inputs
from ...likelihoods import Likelihood
from ...models.bnn import BNN
from ...models.training_pass import points_of
from ...networks.cut import Backbone, Tap
from ...priors import Prior
from ...runtime import declares
from ...runtime.private import has_hooks
from ...trajectory import Prototypes

Part = TypeVar("Part", bound=nn.Module)

_ELEMENTWISE = (nn.Dropout, nn.ELU, nn.GELU, nn.Identity, nn.LeakyReLU, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh)


class StackedBNN(BNN):
    """The sum of the members' ELBOs, through `BNN`'s own model and guide.

    They take x (B, E, D) and y (B, E, ...), a batch for each member, and f has the shape (E, B, Q).

    The members' parameters become views of this model's, until `release`. Its sites lack a plate for the
    members, so it runs with Pyro's validation off.
    """

    recordable = True

    def __init__(self, members: Sequence[BNN]) -> None:
        first = members[0]
        layers = [stack(group) for group in zip(*map(_layers, members), strict=True)]
        backbone = nn.Sequential(*(_StackedLinear(layer) if type(layer) is nn.Linear else layer for layer in layers))
        likelihood = _StackedLikelihood([member.likelihood for member in members])
        super().__init__(backbone, first.num_features, likelihood.inner, first.num_data)
        self.likelihood = cast(Likelihood, likelihood)  # it has the methods that training calls
        self.posterior = stack([member.posterior for member in members])
        self.members = tuple(members)

    @staticmethod
    def accepts(bnn: BNN) -> bool:
        """Whether the network is a plain, trainable MLP in float32 or finer."""
        layers = list(_layers(bnn))
        linears = [layer for layer in layers if type(layer) is nn.Linear]
        return (
            declares(bnn.posterior, "stackable")
            and declares(bnn.likelihood, "stackable")
            and not (bnn.weight_noise or bnn.autocast or bnn.compiler)
            and all(type(layer) in (nn.Linear, *_ELEMENTWISE) or declares(layer, "stackable") for layer in layers)
            and len(set(linears)) == len(linears) > 0
            and all(parameter.requires_grad for parameter in bnn.parameters())
            and not any(map(has_hooks, bnn.modules()))
        )

    def follow_priors(self) -> None:
        """Take on the priors that the members have now."""
        self.priors = tuple(stack(group) for group in zip(*(member.priors for member in self.members), strict=True))
        self.bayesian.fill_(bool(self.priors))

    def release(self) -> None:
        """Give the members' parameters memory of their own again."""
        for member in self.members:
            member.likelihood.flat = cast(_StackedLikelihood, self.likelihood).inner.flat
            for parameter in member.parameters():
                parameter.data = parameter.data.clone()

    def context_points(
        self, x: Inputs, priors: dict[int, Prior], weights: object = None
    ) -> tuple[Points, dict[int, Points]]:
        width = self.likelihood.num_functions
        return points_of(x, priors, width, lambda rows, _: self.backbone(cast(Tensor, rows).transpose(0, 1)))


class _StackedLikelihood(nn.Module):
    """What training asks of a `Likelihood`, for targets (B, E, ...)."""

    recordable = True

    def __init__(self, parts: Sequence[Likelihood]) -> None:
        super().__init__()
        self.parts, self.inner, self.num_functions = tuple(parts), stack(parts, buffers=False), parts[0].num_functions

    def conform(self, y: Tensor, f: Tensor) -> Tensor:
        return self.inner.conform(y.transpose(0, 1).flatten(0, 1), f.flatten(0, 1)).unflatten(0, f.shape[:2])

    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.TorchDistribution:
        return self.inner.distribution(f, scale)

    def example_weights(self, y: Tensor) -> Tensor | None:
        return self.inner.example_weights(y)

    def misfit(self, f: Tensor, y: Tensor) -> Tensor:
        return torch.stack([part.misfit(f[member], y[:, member]) for member, part in enumerate(self.parts)])


class _StackedLinear(nn.Module):
    recordable = True

    def __init__(self, stacked: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = stacked.weight, stacked.bias

    def forward(self, x: Tensor) -> Tensor:
        return x.bmm(self.weight.mT) if self.bias is None else self.bias.baddbmm(x, self.weight.mT)


def stack(modules: Sequence[Part], buffers: bool = True) -> Part:
    """A module like the first, with their tensors stacked. Vectors (D,) become (E, 1, D), to broadcast over rows.

    A member whose fold holds all of a class or bin lacks that prototype. It is padded with one that is never near.
    """
    stacked = copy.deepcopy(modules[0])
    for part, *sources in zip(stacked.modules(), *(module.modules() for module in modules), strict=True):
        for name, _ in [*part.named_parameters(recurse=False), *(part.named_buffers(recurse=False) if buffers else ())]:
            tensors = [getattr(source, name) for source in sources]
            filler = -1e30 if isinstance(part, Prototypes) and name == "offsets" else 0.0
            values = pad_sequence([torch.atleast_1d(tensor.detach()) for tensor in tensors], True, filler)
            values = values.unsqueeze(1) if values.ndim == 2 else values
            is_parameter = isinstance(tensors[0], nn.Parameter)
            setattr(part, name, nn.Parameter(values) if is_parameter else values)
            for tensor, view in zip(tensors if is_parameter else (), values, strict=False):
                tensor.data = view.view_as(tensor)
    return stacked


def _layers(bnn: BNN) -> Iterator[nn.Module]:
    """The backbone's layers in order, as far as `Sequential`s tell it."""

    def flatten(module: nn.Module) -> Iterator[nn.Module]:
        if type(module) is not nn.Sequential:
            yield module
            return
        for layer in module:
            yield from flatten(layer)

    layers = list(flatten(bnn.backbone.network if isinstance(bnn.backbone, Backbone) else bnn.backbone))
    yield from layers[:-1] if isinstance(layers[-1], Tap) else layers
