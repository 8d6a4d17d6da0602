"""The one Pyro model and guide through which every method runs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple, Self

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from ..contexts import Points
from ..data import inputs
from ..data.batches import unpack
from ..data.inputs import Inputs
from ..distributions import Head
from ..guides import MeanField, Point
from ..likelihoods import Likelihood
from ..networks import cut_head
from ..predictions import Prediction
from ..priors import Prior, WeightPrior
from ..priors.base import Term
from ..runtime.modes import evaluating
from . import sites
from .base import Predictor
from .batch_norm import TrainingRowsOnly
from .export import FixedHead, fix_flag
from .joined import JoinedGuide
from .last_layer import LastLayerNetwork
from .names import scoped
from .parameters import register_parameters
from .recomputation import recomputable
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
    :param name: prefixes its sites and parameters, as in "name.f", so that one Pyro model can hold several.

    Example::

        bnn = BNN(backbone, num_features=512, likelihood=likelihoods.Categorical(10), num_data=len(train))
        svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
        for x, y in loader:
            svi.step(x, y)

    The sites in training are `h` (B, H), `f` (B, Q), `y` in the plate `data`, and for the i-th prior
    `f_context_i` in the plate `context_i`, or `psi` for a `WeightPrior`. Under `Predictive` they are `psi`
    (Q, H + 1), `f` and `y`, and each draw is a whole function. Calibration applies to `guide`'s draws alone.
    """

    recordable = True
    has_outside_likelihood: Tensor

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
        if num_data < 1 or not weight_noise >= 0:
            raise ValueError(f"Expected num_data >= 1 and weight_noise >= 0, got {num_data} and {weight_noise}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f'name must be a string such as "a", or None, got {name!r}.')
        self.num_data, self.weight_noise, self.name = num_data, weight_noise, name
        # Whether the last step trained f for a likelihood of the user's, through `latent`.
        self.register_buffer("has_outside_likelihood", torch.zeros_like(self.bayesian))
        self._parent_context: Any = None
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
        bnn._start_from(linear)
        return bnn

    @torch.no_grad()
    def _start_from(self, linear: nn.Linear) -> None:
        self.posterior.loc.copy_(Head.of_linear(linear).loc)

    def forward(self, x: Any) -> Tensor:
        """The mean outputs (B, Q), as a plain network gives them: logits, log rates, or values in the targets' units.

        They are differentiable and uncalibrated, and dropout and BatchNorm follow the module's mode.
        """
        if self._parent_context is not None and self._parent_context.active:
            self._register_parameters()  # as a PyroModule does for its plain layers
        x = self.as_inputs(x)
        f = Head(self.posterior.loc).mean(self._as_features(inputs.call(self.backbone, x), x))
        if self.training and f.requires_grad:
            f.register_hook(lambda _: self.calibration.expire())
        return self.likelihood.in_user_units(f)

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
        return sites.program(self, "_model")

    @property
    def guide(self) -> sites.Program:
        """`guide(x, y=None)`."""
        return sites.program(self, "_guide")

    @property
    def weight_space_model(self) -> WeightSpaceModel:
        """`model(x, y=None)` with Ψ as its only latent and the backbone fixed, for autoguides and NUTS."""
        return WeightSpaceModel(self)

    def joined_guide(self, model: Callable[..., Any], autoguide: Callable[..., Any], *others: "BNN") -> JoinedGuide:
        """A guide for a model of your own that calls `latent`: ours for the network, `autoguide` for the rest.

        :param others: any further networks that the model runs on the same inputs, in its order.
        """
        return JoinedGuide([self, *others], model, autoguide)

    def latent(self, x: Any) -> Latent:
        """Draw f under the priors, inside a Pyro model. Call it once, outside any plate and before other latents.

        Your likelihood then gives f its meaning, so after training, `predict` and `calibrate` refuse.
        """
        if sites.predicting():
            return self._whole_function(x)[0]
        f, h = self._under_priors(x)
        for value in (f, h):
            if value.requires_grad:
                value.register_hook(self._on_outside_backward)
        return Latent(sites.per_plate(f), h)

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

    def _model(self, x: Any, y: Any = None) -> Tensor:
        if not sites.predicting():
            f = sites.per_plate(self._under_priors(x).f)
            return sites.observe(self.prefix, self.likelihood, f, y, self.num_data)
        self.check_likelihood()
        (f, _), scale = self._whole_function(x)
        return sites.observe(self.prefix, self.likelihood, f, y, self.num_data, scale)

    def _whole_function(self, x: Any) -> tuple[Latent, Tensor | float]:
        """The sites `psi` and `f` under `Predictive`, and the likelihood's scale for that Ψ."""
        h, shift = self.features_and_shift(x)
        psi, is_fitted = sites.receive_weights(self.prefix, self.weight_prior().weights(self.posterior.loc))
        f = Head(sites.per_plate(psi)).mean(h)
        scale: Tensor | float = 1.0
        if is_fitted:
            f, scale = f + shift, self.calibration.factors()[0]
        pyro.deterministic(self.prefix + "f", self.likelihood.in_user_units(f, scale), event_dim=2)
        return Latent(f, h), scale

    def _under_priors(self, x: Any) -> Latent:
        """The model's sites in training, but for `y`."""
        x, prefix = self.as_inputs(x), self.prefix

        def alone() -> Step:
            with evaluating(self.backbone):
                return self._step(x, None)

        h, step = sites.receive(prefix + "h", (inputs.count(x), self.num_features), self.posterior.loc, alone)
        f = pyro.sample(prefix + "f", sites.Computed(step.q_f.rsample, h, step.q_f.shape()))
        for index, term in step.terms.items():
            sites.declare(prefix, index, term, term.p, h.device)
            log_factor = self.priors[index].weight_factor(self._trainable_weights())
            if log_factor is not None:
                pyro.factor(f"{prefix}weights_{index}", log_factor)
        return Latent(f, h)

    def _guide(self, x: Any, y: Any = None) -> None:
        prefix = self.prefix
        if sites.predicting():
            sites.send_weights(prefix, self.calibrated_head().weights())
            return
        if y is None and torch.is_grad_enabled() and any(prior.relative for prior in self.priors):
            raise ValueError("A relative kl_weight needs y under the BNN's own likelihood: pass y, or use a number.")
        inputs.check_step(x)
        self._register_parameters()
        # Evaluating the loss is not training, and must leave BatchNorm's statistics alone.
        with nullcontext() if torch.is_grad_enabled() else evaluating(self.backbone):
            step = self._step(self.as_inputs(x), y)
        sites.send(prefix + "h", step)
        f = pyro.sample(prefix + "f", step.q_f.to_event(1).mask(False))
        for index, term in step.terms.items():
            sites.declare(prefix, index, term, term.q, f.device)
        if f.requires_grad:
            f.register_hook(self._on_backward)

    def _register_parameters(self) -> None:
        scope, named = scoped(""), self.named_parameters(self.name or self._pyro_name)
        register_parameters(self, ((scope + name, parameter) for name, parameter in named))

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
        rows_only = TrainingRowsOnly(size, inputs.count(rows)) if extras else None

        def run() -> Tensor:
            with torch.autocast(self.device.type, self.autocast) if lower else nullcontext():
                return self._as_features(call(self.backbone, rows), rows)

        h = recomputable(run, self.backbone, rows_only, weights, self.posterior.loc) if extras or weights else run()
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
        self.has_outside_likelihood.fill_(False)

    def _on_outside_backward(self, gradient: Tensor) -> None:
        """It runs after the guide's `_on_backward`, which was registered first."""
        self._on_backward(gradient)
        self.has_outside_likelihood.fill_(True)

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

    def weight_prior(self) -> WeightPrior:
        """The `WeightPrior` that is set, or else N(0, 1): what `model` draws Ψ from when nothing supplies it."""
        return next((prior for prior in self.priors if isinstance(prior, WeightPrior)), None) or WeightPrior()

    def _precise_parts(self) -> list[nn.Module]:
        return [*super()._precise_parts(), *self.priors]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As any module's, outside the PyroModule context that would put the weights in the global store's hands."""
        return nn.Module.__call__(self, *args, **kwargs)

    def _pyro_set_supermodule(self, name: str, context: Any) -> None:
        """A parent's name prefixes the parameters, and its context stays its own."""
        self._pyro_name, self._parent_context = name, context
