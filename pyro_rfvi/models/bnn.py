"""The one Pyro model and guide through which every method runs."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, Self

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .. import inputs
from ..contexts import Points
from ..data import unpack
from ..guides import MeanField, Point
from ..head import Head
from ..inputs import Inputs
from ..likelihoods import Likelihood
from ..modes import evaluating
from ..networks import cut_head
from ..priors import Prior, WeightPrior
from ..priors.base import Term
from . import sites
from .batch_norm import TrainingRowsOnly
from .joined import JoinedGuide
from .last_layer import LastLayerNetwork
from .parameters import register_parameters
from .weight_space import WeightSpaceModel


class Latent(NamedTuple):
    """A draw of the outputs f (..., B, Q), and the features h (B, H) under it."""

    f: Tensor
    h: Tensor


class Step(NamedTuple):
    """All that one backbone pass gives: the features, q(f) at the batch, and each acting prior's term."""

    h: Tensor
    q_f: Any
    terms: dict[int, Term]


@cache
def _compiled_call(backend: str) -> Callable[..., Any]:
    return torch.compile(inputs.call, backend=backend)


class BNN(LastLayerNetwork, PyroModule):
    """A network with a Bayesian last layer, f = Ψ [backbone(x), 1], and priors over its outputs::

        -ELBO = N · [mean NLL + Σ_priors λ · mean KL(q(f(points)) ‖ p(f(points)))]

    With no prior set, Ψ is a point estimate and the loss is the plain network's.

    :param backbone: maps a batch of inputs to features (B, `num_features`). It is trained in place.
    :param num_data: N, the size of the training set.
    :param posterior: the family of q(Ψ), a class from `guides`.
    :param weight_noise: EB-VI's σ. While priors are set, each step adds this much Gaussian noise to all weights.

    Example::

        bnn = BNN(backbone, num_features=512, likelihood=likelihoods.Categorical(10), num_data=len(train))
        svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
        for x, y in loader:
            svi.step(x, y)

    The sites in training are `h` (B, H), `f` (B, Q), `y` in the plate `data`, and for the i-th prior
    `f_context_i` in the plate `context_i`, or `psi` for a `WeightPrior`. Under `Predictive` they are `psi`
    (Q, H + 1), `f` and `y`, with calibration applied, and each draw is a whole function.
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        likelihood: Likelihood,
        num_data: int,
        *,
        posterior: type[Point] = MeanField,
        weight_noise: float = 0.0,
    ) -> None:
        super().__init__(backbone, num_features, likelihood, posterior)
        if num_data < 1 or not weight_noise >= 0:
            raise ValueError(f"Expected num_data >= 1 and weight_noise >= 0, got {num_data} and {weight_noise}.")
        self.num_data, self.weight_noise = num_data, weight_noise
        self.autocast: torch.dtype | None = None  # a lower precision for the backbone in training steps
        self.compiler: str | None = None  # a `torch.compile` backend for the backbone in training steps
        # Priors are settings of training, as the optimiser is: a plain tuple keeps them out of the state_dict.
        self.priors: tuple[Prior, ...] = ()

    @classmethod
    def from_network(
        cls, network: nn.Module, example_input: Any, likelihood: Likelihood, num_data: int, **options: Any
    ) -> Self:
        """Copy a network that ends in a Linear layer, and make that layer Bayesian, starting from its weights.

        :param example_input: a batch of inputs, to find the last layer by.
        :param options: passed to the constructor.
        """
        return cls.from_parts(*cut_head(network, unpack(example_input)[0]), likelihood, num_data, **options)

    @classmethod
    def from_parts(
        cls, backbone: nn.Module, linear: nn.Linear, likelihood: Likelihood, num_data: int, **options: Any
    ) -> Self:
        """As `from_network`, for a network that is in two parts already. The backbone is not copied."""
        bnn = cls(backbone, linear.in_features, likelihood, num_data, **options)
        if linear.out_features != likelihood.num_outputs:
            raise ValueError(
                f"The network has {linear.out_features} outputs, and this {type(likelihood).__name__} needs "
                f"{likelihood.num_outputs}: resize the network's last layer, or change the likelihood."
            )
        bnn._follow(linear.weight)
        with torch.no_grad():
            bnn.posterior.loc.copy_(Head.of_linear(linear).loc)
        return bnn

    def set_priors(self, *priors: Prior) -> None:
        """Replace all priors. With none, training and prediction use the point estimate."""
        for prior in priors:
            if not isinstance(prior, Prior):
                raise TypeError(f"Expected priors such as priors.IsotropicPrior(), one per argument, got {prior!r}.")
            prior.check(Head(self.posterior.loc).first(self.likelihood.num_functions))
        if sum(isinstance(prior, WeightPrior) for prior in priors) > 1:
            raise ValueError("Ψ can have only one WeightPrior, got several.")
        if bool(priors) != bool(self.bayesian):
            self.calibration.expire()
        self.priors = tuple(prior.to(self.posterior.loc) for prior in priors)
        self.bayesian.fill_(bool(priors))

    @property
    def model(self) -> sites.Program:
        """`model(x, y=None)`. Run it with `guide`, or alone."""
        return sites.Program(self, self._model)

    @property
    def guide(self) -> sites.Program:
        """`guide(x, y=None)`."""
        return sites.Program(self, self._guide)

    @property
    def weight_space_model(self) -> WeightSpaceModel:
        """`model(x, y=None)` with Ψ as its only latent and the backbone fixed, for autoguides and NUTS."""
        return WeightSpaceModel(self)

    def joined_guide(self, model: Callable[..., Any], autoguide: Callable[..., Any]) -> JoinedGuide:
        """A guide for a model of your own that calls `latent`: ours for the network, `autoguide` for the rest."""
        return JoinedGuide(self, model, autoguide)

    def latent(self, x: Any) -> Latent:
        """Draw f under the priors, inside a Pyro model. Call it once, outside any plate and before other latents."""
        x = self.as_inputs(x)
        if sites.predicting():
            h, profile = self.features_and_profile(x)
            psi = pyro.sample("psi", self.weight_prior().weights(self.posterior.loc))
            f = Head(sites.per_plate(psi)).mean(h) + self.calibration.evidence(h, profile)
            pyro.deterministic("f", self.likelihood.in_user_units(f, self.calibration.factors()[0]), event_dim=2)
            return Latent(f, h)

        def alone() -> Step:
            with evaluating(self.backbone):
                return self._step(x, None)

        h, step = sites.receive("h", (inputs.count(x), self.num_features), self.posterior.loc, alone)
        f = pyro.sample("f", sites.Computed(step.q_f.rsample, h, step.q_f.shape()))
        for index, term in step.terms.items():
            sites.declare(index, term, term.p, h.device)
            log_factor = self.priors[index].weight_factor(self._trainable_weights())
            if log_factor is not None:
                pyro.factor(f"weights_{index}", log_factor)
        return Latent(sites.per_plate(f), h)

    def _model(self, x: Any, y: Any = None) -> Tensor:
        f = self.latent(x).f
        scale = self.calibration.factors()[0] if sites.predicting() else 1.0
        return sites.observe(self.likelihood, f, y, self.num_data, scale)

    def _guide(self, x: Any, y: Any = None) -> None:
        if sites.predicting():
            pyro.sample("psi", self.calibrated_head().weights())
            return
        if y is None and torch.is_grad_enabled() and any(prior.relative for prior in self.priors):
            raise ValueError("A relative kl_weight needs y under the BNN's own likelihood: pass y, or use a number.")
        inputs.check_step(x)
        register_parameters(self, self._pyro_name)
        # Evaluating the loss is not training, and must leave BatchNorm's statistics alone.
        with nullcontext() if torch.is_grad_enabled() else evaluating(self.backbone):
            step = self._step(self.as_inputs(x), y)
        sites.send("h", step)
        f = pyro.sample("f", step.q_f.to_event(1).mask(False))
        for index, term in step.terms.items():
            sites.declare(index, term, term.q, f.device)
        if f.requires_grad:
            f.register_hook(self._on_backward)

    def _step(self, x: Inputs, y: Any) -> Step:
        priors = {index: prior for index, prior in enumerate(self.priors) if prior.kl_weight != 0}
        head = self.posterior() if self.priors else Head(self.posterior.loc)
        if self.weight_noise and self.priors:
            head = Head(self._noisy(head.loc), head.scale, head.mixing)
        batch, points = self.context_points(x, priors, self._training_weights())
        q_f = head.at(batch.features)
        misfit = None if y is None else lambda: self.likelihood.misfit(q_f.mean.detach(), inputs.as_tensor(y)).detach()
        terms = {index: prior.term(head, points[index], self.num_data, misfit) for index, prior in priors.items()}
        return Step(batch.features, q_f, terms)

    def context_points(
        self, x: Inputs, priors: dict[int, Prior], weights: dict[str, Tensor] | None = None
    ) -> tuple[Points, dict[int, Points]]:
        """The training batch and each prior's context as `Points`, from one backbone pass."""
        width, size = self.likelihood.num_functions, inputs.count(x)
        drawn = {index: prior.context.new_inputs(x) for index, prior in priors.items()}
        extras = {index: extra for index, extra in drawn.items() if extra is not None}
        rows = inputs.concatenate([x, *extras.values()])
        lower = self.autocast is not None and self.backbone.training
        call = _compiled_call(self.compiler) if self.compiler and self.backbone.training else inputs.call
        with (
            TrainingRowsOnly(size, inputs.count(rows)) if extras else nullcontext(),
            torch.autocast(self.posterior.loc.device.type, self.autocast) if lower else nullcontext(),
        ):
            h = self._as_features(call(self.backbone, rows, weights), rows)
        parts = h.split([size, *map(inputs.count, extras.values())]) if extras else (h,)
        batch = Points(parts[0], x, width)
        new = {
            index: Points(part, extra, width) for (index, extra), part in zip(extras.items(), parts[1:], strict=True)
        }
        return batch, {index: prior.context.points(batch, new.get(index)) for index, prior in priors.items()}

    def _training_weights(self) -> dict[str, Tensor] | None:
        """Values that stand in for the backbone's weights in one step, if any do."""
        if not (self.weight_noise and self.priors):
            return None
        return {name: self._noisy(weight) for name, weight in self.backbone.named_parameters() if weight.requires_grad}

    def _noisy(self, weight: Tensor) -> Tensor:
        return weight.add(torch.randn_like(weight), alpha=self.weight_noise)

    def _trainable_weights(self) -> Iterator[Tensor]:
        yield from (weight for weight in self.backbone.parameters() if weight.requires_grad)
        yield self.posterior.loc

    def _on_backward(self, gradient: Tensor) -> None:
        self.calibration.expire()
        self.bayesian.fill_(bool(self.priors))

    def weight_prior(self) -> WeightPrior:
        """The `WeightPrior` that is set, or else N(0, 1): what `model` draws Ψ from when nothing supplies it."""
        return next((prior for prior in self.priors if isinstance(prior, WeightPrior)), None) or WeightPrior()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for prior in self.priors:
            prior._apply(fn)
        return super()._apply(fn, recurse)

    def __call__(self, x: Any, y: Any = None) -> Tensor:
        """Run `model`, outside the PyroModule context that would put the weights in the global store's hands."""
        return self._model(x, y)

    def _pyro_set_supermodule(self, name: str, context: Any) -> None:
        self._pyro_name = name  # a parent's name prefixes the parameters, and its context stays its own
