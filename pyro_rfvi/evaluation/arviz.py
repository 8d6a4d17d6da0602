"""A model's draws as ArviZ reads them."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data import Data, as_columns, check_positive
from ..models import BNN
from ..priors import Prior
from .draws import Draws, Query, output_indices, output_names, posterior_draws, prior_draws

DRAWS, MIN_DRAWS = 1000, 100
MAX_PRODUCTS = 2 * 10**11
"""The multiplications that the default number of draws may cost: several seconds on one core."""
MAX_NUMBERS = 2**26
"""How many numbers `psi` and `f` hold by default: 256 MB in float32."""


def to_arviz(
    bnn: BNN,
    x: Data,
    y: Tensor | ArrayLike | None = None,
    prior: Prior | None = None,
    *,
    draws: int | None = None,
    outputs: Iterable[int | str] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Any:
    """Independent draws as one chain: an `InferenceData` for ArviZ 0.23, and an `xarray.DataTree` for ArviZ 1.

    ========================  ==========================================================
    group                     variables, after the dimensions `chain` and `draw`
    ========================  ==========================================================
    `posterior`               `psi` (output, feature) and `f` (obs, output)
    `posterior_predictive`    `y` (obs), or (obs, target) for targets of several columns
    `log_likelihood`          `y`, likewise
    `observed_data`           `y`, likewise
    `prior`                   `f`, if a prior is passed
    `prior_predictive`        `y`, if a prior is passed
    ========================  ==========================================================

    Calibration applies. `f` holds logits, log rates, or a regression's mean in the targets' units. With
    noise="input", the weights that give the noise are in `psi_noise` (noise_output, feature).

    :param y: the targets, unless x is labelled data such as a Dataset or a DataLoader.
    :param prior: such as `bnn.priors[0]`.
    :param draws: by default 1,000; for a large problem as few as 100, with a warning.
    :param outputs: the numbers or class names of the outputs that `psi` and `f` keep. By default all; for a large
        problem those that fit in 256 MB, with a warning. The other variables always rest on all outputs.

    Example::

        idata = to_arviz(bnn, x, y, prior=bnn.priors[0])
        az.loo(idata)
    """
    query = Query(bnn, x, prior, batch_size, labelled=y is None)
    observed = as_columns(torch.cat(query.targets) if y is None else y, bnn.likelihood.width, query.size)
    number, kept = _choose_sizes(bnn, query.size, prior is not None, draws, outputs)
    noise_rows = range(bnn.likelihood.num_functions, bnn.likelihood.num_outputs)
    posterior = posterior_draws(query, number, kept, seed, observed, psi_rows=[*kept, *noise_rows])
    before = None if prior is None else prior_draws(query, prior, number, kept, seed + 1)
    return _assemble(bnn, kept, observed, posterior, before)


def _choose_sizes(
    bnn: BNN, size: int, has_prior: bool, draws: int | None, outputs: Iterable[int | str] | None
) -> tuple[int, list[int]]:
    """The number of draws and the outputs to keep. It warns of whatever the defaults leave out."""
    weights, width, cuts = bnn.posterior.loc, bnn.likelihood.num_functions, []
    if draws is None:
        # Drawing a weight costs about as much as applying it to 100 inputs.
        draws = min(max(MAX_PRODUCTS // (weights.numel() * (size + 100)), MIN_DRAWS), DRAWS)
        if draws < DRAWS:
            cuts.append(f"makes {draws} draws rather than {DRAWS} (set draws= to choose)")
    check_positive(draws=draws)
    if outputs is None:
        room = max(MAX_NUMBERS // (draws * (weights.shape[1] + size * (1 + has_prior))), 1)
        outputs = range(min(room, width))
        if room < width:
            cuts.append(f"keeps psi and f for only the first {room} of {width} outputs (set outputs= to choose)")
    if cuts:
        warnings.warn(
            f"For {size} inputs and a last layer of shape {tuple(weights.shape)}, to_arviz {', and '.join(cuts)}. "
            "Predictions and the log likelihood still use every output and every input.",
            stacklevel=3,
        )
    return draws, output_indices(bnn, outputs)


def _assemble(bnn: BNN, kept: list[int], observed: Tensor, posterior: Draws, prior: Draws | None) -> Any:
    import arviz
    import xarray

    names, width = output_names(bnn), observed.shape[1]
    psi, psi_noise = posterior["psi"][:, : len(kept)], posterior["psi"][:, len(kept) :]
    coords = {
        "chain": [0],
        "draw": range(len(psi)),
        "obs": range(len(observed)),
        "output": [names[index] for index in kept],
        "noise_output": range(psi_noise.shape[1]),
        "feature": [*map(str, range(bnn.num_features)), "bias"],
        "target": names if len(names) == width else range(width),
    }
    y_dims = ("obs",) if width == 1 else ("obs", "target")
    support: Any = bnn.likelihood.distribution(bnn.posterior.loc.new_zeros(1, len(bnn.posterior.loc))).support

    def array(values: Tensor, *dims: str) -> xarray.DataArray:
        data = values.detach().cpu().reshape([len(coords[dim]) for dim in dims]).numpy()
        return xarray.DataArray(data, {dim: list(coords[dim]) for dim in dims}, dims)

    def drawn(values: Tensor, *dims: str) -> xarray.DataArray:
        return array(values, "chain", "draw", *dims)

    def as_targets(values: Tensor) -> Tensor:
        """ArviZ tells discrete data by their dtype."""
        if support.is_discrete:
            return values.cpu().double().clamp_max(2.0**62).long()
        return values.cpu().to(posterior["y"].dtype, copy=True)

    groups = {
        "posterior": {"psi": drawn(psi, "output", "feature"), "f": drawn(posterior["f"], "obs", "output")},
        "posterior_predictive": {"y": drawn(as_targets(posterior["y"]), *y_dims)},
        "log_likelihood": {"y": drawn(posterior["log_likelihood"], *y_dims)},
        "observed_data": {"y": array(as_targets(observed), *y_dims)},
    }
    if psi_noise.numel():
        groups["posterior"]["psi_noise"] = drawn(psi_noise, "noise_output", "feature")
    if prior is not None:
        groups["prior"] = {"f": drawn(prior["f"], "obs", "output")}
        groups["prior_predictive"] = {"y": drawn(as_targets(prior["y"]), *y_dims)}
    attrs = {"inference_library": "pyro_rfvi", "num_outputs": len(names)}
    tree = xarray.DataTree.from_dict({name: xarray.Dataset(group, attrs=attrs) for name, group in groups.items()})
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree
