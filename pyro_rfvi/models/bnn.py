"""The one Pyro model and guide through which every method runs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from ..contexts import Points
from ..data import Data, Inputs, inputs
from ..data.forms import unpack
from ..distributions import Head
from ..guides import MeanField, Point
from ..likelihoods import Likelihood
from ..networks import cut_head
from ..predictions import Prediction
from ..priors import Prior
from ..priors.weight import weight_prior_among
from ..runtime import evaluating
from . import sites
from .base import Predictor
from .export import FixedHead, fix_flag
from .joined import JoinedGuide
from .last_layer import LastLayerNetwork
from .names import check_unused, scoped
from .pyro_network import PyroNetwork
from .sites import Computed, Step, plate
from .training_pass import points_of, training_features
from .weight_space import WeightSpaceModel


class Latent(NamedTuple):
    """A draw of the outputs f (..., B, Q), and the features h (B, H) under it."""

    f: Tensor
    h: Tensor


class BNN(PyroNetwork):
    """A network with a Bayesian last layer, f = Ψ [backbone(x), 1], and priors over its outputs::

        -ELBO = N · [mean NLL + Σ_priors λ · mean KL(q(f(points)) ‖ p(f(points)))]

    With no prior set, Ψ is a point estimate and the loss is the plain network's. `help(bnn.model)` lists the sites.

    :param backbone: maps a batch of inputs to features (B, `num_features`). It is trained in place.
    :param num_data: N, the size of the training set.
    :param posterior: the family of q(Ψ), a class from `guides`.
    :param weight_noise: EB-VI's σ. While priors are set, each step adds this much Gaussian noise to all weights.
    :param name: prefixes its sites and parameters, as in "name.f", so that one Pyro model can hold several.

    Example::

        bnn = BNN(backbone, num_features=512, likelihood=likelihoods.Categorical(10), num_data=len(train))
        svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
        for x, y in loader:
            svi.step(x, y)
    """

    recordable = True

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        likelihood: Likelihood,
        num_data: int,
        *,
        posterior: type[Point] = MeanField,
        weight_noise: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(backbone, num_features, likelihood, posterior)
        self._configure(num_data, name)
        if not weight_noise >= 0:
            raise ValueError(f"Expected weight_noise >= 0, got {weight_noise}.")
        self.weight_noise = weight_noise
        # Whether the last step trained f for a likelihood of the user's, through `latent`.
        self.has_outside_likelihood = nn.Buffer(torch.zeros_like(self.bayesian))

    def training_model(self, x: Inputs, y: Tensor | None = None, *, observe: bool = True) -> Tensor | Latent:
        """`model(x, y=None)`, for a batch of B of the N examples and each prior's M context points z_i::

            h           = backbone(x)                  (B, H)
            f           = Ψ [h, 1]                     (B, Q), with Ψ from the guide's q
            f_context_i ~ p_i(f(z_i))                  in the plate context_i, scaled by λ_i N / M
            y           ~ likelihood(f)                in the plate data, scaled by N / B

        The priors are on values of the function, so y depends on `f_context_i` only through the Ψ that they share.
        A `kl_weight` of "elbo" has the scale 1, and a relative one is set at each step. A prior in weight space has
        the site `psi` instead, and one with a factor over all weights adds `weights_i`.

        The backbone runs once a step, in the guide, whose site `h` carries the step's distributions to the model:
        q(f), and each prior's q and p. `h` and `f` add nothing to the ELBO, and take the guide's values. Run alone,
        the model computes them itself. Under `Predictive`, `predictive_model` runs instead.

        :param observe: False stops before `y`, for `latent`.
        """
        x, prefix, loc = self.as_inputs(x), self.prefix, self.posterior.loc
        with sites.Receiver(lambda: self._step(x, None, is_training=False)) as shared:
            h = pyro.sample(prefix + "h", Computed(shared.features, loc, (inputs.count(x), self.num_features)))
        _, q_f, terms = shared.step()
        f = pyro.sample(prefix + "f", Computed(q_f.rsample, h, q_f.shape()))

        for i, term in terms.items():
            with poutine.scale(scale=term.scale):
                if self.priors[i].in_weight_space:
                    pyro.sample(prefix + "psi", term.p)
                else:
                    with plate(f"{prefix}context_{i}", term.size, loc.device), poutine.mask(mask=term.mask):
                        pyro.sample(f"{prefix}f_context_{i}", term.p)
            if (log_factor := self.priors[i].weight_factor(self._trainable_weights())) is not None:
                pyro.factor(f"{prefix}weights_{i}", log_factor)
        if not observe:
            return self._for_outside_likelihood(f, h)

        f = sites.per_plate(f)
        y, weight = sites.weighted_targets(self.likelihood, f, y, self.num_data)
        with plate(prefix + "data", f.shape[-2], loc.device), poutine.scale(scale=weight):
            return pyro.sample(prefix + "y", self.likelihood.distribution(f), obs=y)

    def training_guide(self, x: Inputs, y: Tensor | None = None) -> None:
        """`guide(x, y=None)`: what q(Ψ) gives `f` and each `f_context_i`, in the model's plates and scales.

        Only a relative λ reads y.
        """
        if y is None and torch.is_grad_enabled() and any(prior.relative for prior in self.priors):
            raise ValueError("A relative kl_weight needs y under the BNN's own likelihood: pass y, or use a number.")
        inputs.check_step(x)
        self._register_parameters()
        prefix, step = self.prefix, self._step(self.as_inputs(x), y, is_training=torch.is_grad_enabled())
        check_unused(scoped(prefix + "h"))
        h = step.h
        pyro.sample(prefix + "h", Computed(lambda: h, h, h.shape), infer={"step": step})  # type: ignore[arg-type]
        f = pyro.sample(prefix + "f", step.q_f.to_event(1).mask(False))

        for i, term in step.terms.items():
            with poutine.scale(scale=term.scale):  # TraceMeanField_ELBO reads the guide's scale alone
                if self.priors[i].in_weight_space:
                    pyro.sample(prefix + "psi", term.q)
                else:
                    with plate(f"{prefix}context_{i}", term.size, h.device), poutine.mask(mask=term.mask):
                        pyro.sample(f"{prefix}f_context_{i}", term.q)
        if f.requires_grad:
            f.register_hook(self._on_backward)

    def predictive_model(self, x: Inputs, y: Tensor | None = None, *, observe: bool = True) -> Tensor | Latent:
        """The model under `Predictive`, where each draw is a whole function::

            psi ~ the WeightPrior, or N(0, 1)    (Q, H + 1)
            f   = Ψ [h, 1]                       (B, Q), in the targets' units
            y   ~ likelihood(f)

        Calibration applies if Ψ is the guide's, and not if it is the prior's or a sampler's.
        """
        if observe:
            self.check_likelihood()
        h, shift = self.features_and_shift(x)
        with poutine.trace() as drawn:
            psi = pyro.sample(self.prefix + "psi", weight_prior_among(self.priors).weights(self.posterior.loc))
        f = Head(sites.per_plate(psi)).mean(h)
        is_calibrated = sites.is_posterior(self.prefix, drawn.trace)
        f, scale = (f + shift, self.calibration.factors()[0]) if is_calibrated else (f, 1.0)
        pyro.deterministic(self.prefix + "f", self.likelihood.in_user_units(f, scale), event_dim=2)
        return sites.observe(self.prefix, self.likelihood, f, y, self.num_data, scale) if observe else Latent(f, h)

    def predictive_guide(self, x: Inputs, y: Tensor | None = None) -> None:
        """The guide under `Predictive`: Ψ from the calibrated posterior."""
        sites.sample_posterior(self.prefix, self.calibrated_head().weights())

    def _step(self, x: Inputs, y: Tensor | None, is_training: bool) -> Step:
        """Run the backbone once. Evaluating the loss is not training, and leaves BatchNorm's statistics alone."""
        priors, weights = self.acting_priors(), None
        head = self.posterior() if self.priors else Head(self.posterior.loc)
        if self.weight_noise and self.priors:
            head = Head(self._noisy(head.loc), head.scale, head.mixing)
            weights = {name: self._noisy(w) for name, w in self.backbone.named_parameters() if w.requires_grad}
        with nullcontext() if is_training else evaluating(self.backbone):
            batch, points = self.context_points(x, priors, weights)
        q_f = head.at(batch.features)
        misfit = None if y is None else lambda: self.likelihood.misfit(q_f.mean.detach(), inputs.as_tensor(y)).detach()
        terms = {i: prior.term(head, points[i], self.num_data, misfit) for i, prior in priors.items()}
        return Step(batch.features, q_f, terms)

    def context_points(
        self, x: Inputs, priors: dict[int, Prior], weights: dict[str, Tensor] | None = None
    ) -> tuple[Points, dict[int, Points]]:
        """The batch and each prior's context as `Points`, with any `weights` in place of the backbone's."""
        return points_of(x, priors, self.likelihood.num_functions, partial(training_features, self, weights))

    def set_priors(self, *priors: Prior) -> None:
        """Replace all priors. With none, training and prediction use the point estimate."""
        for prior in priors:
            if not isinstance(prior, Prior):
                raise TypeError(f"Expected priors such as priors.IsotropicPrior(), one per argument, got {prior!r}.")
            prior.check(Head(self.posterior.loc).first(self.likelihood.num_functions))
        if sum(prior.in_weight_space for prior in priors) > 1:
            raise ValueError("Ψ can have only one WeightPrior, got several.")
        if bool(priors) != bool(self.bayesian):
            self.calibration.expire()
        self.priors = tuple(prior.to(self.posterior.loc) for prior in priors)
        self.bayesian.fill_(bool(priors))

    @property
    def weight_space_model(self) -> WeightSpaceModel:
        """`model(x, y=None)` with Ψ as its only latent and the backbone fixed, for autoguides and NUTS."""
        self.check_likelihood()
        return WeightSpaceModel(self)

    def latent(self, x: Inputs) -> Latent:
        """Draw f under the priors, inside a Pyro model. Call it once, outside any plate and before other latents.

        Your likelihood then gives f its meaning, so after training, `predict` and `calibrate` refuse.
        """
        return self.form("model")(x, observe=False)

    def joined_guide(self, model: Callable[..., Any], autoguide: Callable[..., Any], *others: "BNN") -> JoinedGuide:
        """A guide for a model of your own that calls `latent`: ours for the network, `autoguide` for the rest.

        :param others: any further networks that the model runs on the same inputs, in its order.
        """
        return JoinedGuide([self, *others], model, autoguide)

    def check_likelihood(self) -> None:
        """Raise if f was trained for another likelihood than this network's own."""
        if self.has_outside_likelihood:
            raise RuntimeError(
                "This network was trained through `latent`, under your model's likelihood, so its own would give wrong "
                "answers. Predict with Predictive(model, guide=guide), or read f from bnn(x) or function_draws. If "
                "your model observes y just as bnn.likelihood.distribution(f) does, call bnn.trust_likelihood()."
            )

    def trust_likelihood(self) -> Self:
        """Say that the model of your own that trained this network observes y as `likelihood` does."""
        self.has_outside_likelihood.fill_(False)
        return self

    @classmethod
    def from_network(
        cls, network: nn.Module, example_input: Data, likelihood: Likelihood, num_data: int, **options: Any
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
        bnn._start_from(linear)
        return bnn

    @torch.no_grad()
    def _start_from(self, linear: nn.Linear) -> None:
        self.posterior.loc.copy_(Head.of_linear(linear).loc)

    def _noisy(self, weight: Tensor) -> Tensor:
        return weight.add(torch.randn_like(weight), alpha=self.weight_noise)

    def _trainable_weights(self) -> Iterator[Tensor]:
        yield from (weight for weight in self.backbone.parameters() if weight.requires_grad)
        yield self.posterior.loc

    def _on_backward(self, gradient: Tensor, is_outside: bool = False) -> None:
        self.calibration.expire()
        self.bayesian.fill_(bool(self.priors))
        self.has_outside_likelihood.fill_(is_outside)

    def _for_outside_likelihood(self, f: Tensor, h: Tensor) -> Latent:
        for value in (f, h):
            if value.requires_grad:
                value.register_hook(partial(self._on_backward, is_outside=True))  # it runs after the guide's hook
        return Latent(sites.per_plate(f), h)

    def _through(self, head: Head, x: Inputs, channel_stats: bool) -> Prediction:
        self.check_likelihood()
        return super()._through(head, x, channel_stats)

    def _snapshot(self) -> Predictor:
        if type(self) is not BNN:
            return super()._snapshot()
        self.check_likelihood()
        backbone, likelihood, channel_stats = copy.deepcopy((self.backbone, self.likelihood, self.channel_stats))
        network: Any = LastLayerNetwork(backbone, self.num_features, likelihood, Point)
        network.posterior, network.channel_stats = FixedHead(self.head()), channel_stats
        fix_flag(network, "bayesian", True)
        return network._calibrated_like(self)

    def _precise_parts(self) -> list[nn.Module]:
        return [*super()._precise_parts(), *self.priors]
