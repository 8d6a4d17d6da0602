"""The methods that the papers compare against: SWAG, SNGP and weight-space VI on all layers.

Each function returns a `Predictor` with a Pyro `model` and `guide`. With `calibrate=False` it is the method as
published. The other baselines are `fit(method="map")`, `fit(method="wvi-last-layer")` and `fit_ensemble`.
"""

from collections.abc import Iterator
from typing import TypeVar, Unpack, cast

from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from .data import Data, Inputs, check_positive
from .models import BNN, SNGP, AllLayersBNN, Predictor, SWAGNetwork
from .runtime import seeded
from .training import Recipe, Trainer
from .training.options import Options
from .training.prepare import prepare_run
from .training.settings import WarmCosine

Model = TypeVar("Model", bound=Predictor)

MIN_SNAPSHOTS = 20


def swag(
    run: Trainer, *, lr: float | None = None, rank: int = 20, draws: int = 30, calibrate: bool = True
) -> SWAGNetwork:
    """Spend the remaining epochs of a copy of `run` at a constant learning rate, and fit SWAG to the iterates.

    There is a snapshot for each remaining epoch, and at least 20 or `rank` of them, evenly spaced in steps.

    :param run: a paused run that is still in phase I. It stays as it is.
    :param lr: the backbone's rate while collecting; the other rates keep their proportions to it. By default
        it is half the run's peak rate: much less, and the iterates hardly spread.

    Example::

        model = swag(training.prepare(network, train, method="map", epochs=20).run(until=16))
    """
    lr = run.settings.lr / 2 if lr is None else lr
    check_positive(lr=lr)
    steps = run.num_steps - run.step
    if steps < rank:
        raise ValueError(f"A rank of {rank} needs as many steps, and the run has {steps} left: pause it earlier.")
    if calibrate:
        run.splits.check_held_out()
    count = min(max(MIN_SNAPSHOTS, rank, run.max_epochs - run.epoch), steps)
    snapshot_steps = {run.step + steps * index // count for index in range(1, count + 1)}

    run = run.branch(Recipe("swag", on_features=True))
    bnn, optimizer = run.bnn, run.optim.optimizer
    with seeded(run.seed, bnn.device):
        model = SWAGNetwork(bnn.backbone, bnn.num_features, bnn.likelihood, rank=rank, draws=draws)
    model.posterior.loc = bnn.posterior.loc

    def record(*_: object) -> None:
        if run.step + 1 in snapshot_steps:  # the run counts a step only after the optimiser has taken it
            model.record()

    def batches() -> Iterator[Inputs]:
        for x, _ in run.splits.sample.shuffled(run.settings.batch_size):
            yield x if run.augment is None else run.augment(model.as_inputs(x))

    run.optim.scheduler = None
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * lr / run.settings.lr
    with optimizer.register_step_post_hook(record):
        run.run().finish(calibrate=False)
    with seeded(run.seed, bnn.device):
        model.fix_draws(batches)
    model.preprocessing, model.class_names = bnn.preprocessing, bnn.class_names
    model.input_spec, model.history = bnn.input_spec, bnn.history
    model.calibration.choose(bnn.calibration.novelty)
    model.add_to_recipe({**bnn.recipe, "swag_lr": lr, "rank": rank, "draws": draws, "snapshots": count})
    return _finish(model, run, calibrate)


def sngp(
    network: nn.Module | str, train: Data, *, calibrate: bool = True, progress: bool = True, **options: Unpack[Options]
) -> SNGP:
    """Train a copy of `network` as an `SNGP`, with a Gaussian process in place of its last layer.

    The arguments are `fit`'s. The factor is tuned on the validation data, with or without `calibrate`.
    """

    def convert(bnn: BNN) -> SNGP:
        return SNGP(bnn.backbone, bnn.num_features, bnn.likelihood, bnn.num_data).to(bnn.device)

    run = prepare_run(network, train, _with_method(options, Recipe("sngp", on_features=True)), convert=convert)
    if run.splits.validation is None:
        raise ValueError("SNGP tunes its factor on held-out data, and there are none: pass more data, or validation=.")
    if calibrate:
        run.splits.check_held_out()
    model = cast(SNGP, run.run(progress=progress).finish(calibrate=False))
    model.fit_precision(run.splits.train.data).tune_factor(run.splits.validation.data)
    return _finish(model, run, calibrate)


def weight_space_vi(
    network: nn.Module | str, train: Data, *, calibrate: bool = True, progress: bool = True, **options: Unpack[Options]
) -> AllLayersBNN:
    """Train a copy of `network` as an `AllLayersBNN`. The arguments are `fit`'s.

    There is no weight decay by default, since the prior does its work.
    """

    def convert(bnn: BNN) -> BNN:
        model = AllLayersBNN(bnn.backbone, bnn.num_features, bnn.likelihood, bnn.num_data).to(bnn.device)
        model.posterior.loc = bnn.posterior.loc
        return cast(BNN, model)  # under a recipe with no priors, a run needs only what every PyroNetwork has

    recipe = Recipe("wvi-all-layers", weight_decay=False)
    run = prepare_run(network, train, _with_method(options, recipe), calibrate, convert=convert)
    model = cast(AllLayersBNN, run.bnn)
    _move_at_the_weights_rate(run, model.all_layers.raw_scale)
    draws, model.num_draws = model.num_draws, 3  # or each epoch's validation would cost more than its training
    run.run(progress=progress).finish(calibrate=False)
    model.num_draws = draws
    return _finish(model, run, calibrate)


def _with_method(options: Options, recipe: Recipe) -> Options:
    if "method" in options:
        raise TypeError(f"This baseline's method is {recipe.name}: drop method=, or pass it to fit.")
    return options | {"method": recipe}


def _move_at_the_weights_rate(run: Trainer, raw_scale: Tensor) -> None:
    """At the tenfold rate of other scales, a whole network's soon reach the prior's, and it underfits."""
    optimizer = run.optim.optimizer
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter is not raw_scale]
    optimizer.add_param_group({"params": [raw_scale], "lr": run.settings.lr, "weight_decay": 0.0})
    run.optim.scheduler = LambdaLR(optimizer, WarmCosine(run.num_steps))


def _finish(model: Model, run: Trainer, calibrate: bool) -> Model:
    if calibrate:
        with seeded(run.seed, model.device):
            run.splits.calibrate(model)
    return model.eval()
