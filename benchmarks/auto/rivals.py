"""The rivals. Each has the same network, first weights, epochs, optimiser and validation rows as "auto"."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from sklearn.covariance import LedoitWolf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, TensorDataset

from pyro_rfvi import BNN
from pyro_rfvi.distributions import Head
from pyro_rfvi.runtime.modes import seeded
from pyro_rfvi.training import Trainer
from pyro_rfvi.training.settings import WarmCosine

Sets = Mapping[str, Tensor]
"""Features or logits for "train", "validation", "test" and each OOD set."""

NEIGHBOURS, MAX_NEIGHBOURS = (1, 10, 50), 20_000


def tempered(logits: Sets, y: Tensor) -> Sets:
    """The logits at the temperature that is most likely on the validation rows."""

    def loss(log: float) -> float:
        return cross_entropy(logits["validation"].double() * 2**-log, y).item()

    best = minimize_scalar(loss, bounds=(-3, 5), method="bounded").x
    return {name: values * 2**-best for name, values in logits.items()}


def feature_scores(h: Tensor, y: Tensor, head: Head) -> dict[str, Callable[[Tensor], Tensor]]:
    """The usual post-hoc scores, from the features and labels of the training and validation rows."""
    bank = normalize(h[:: -(-len(y) // MAX_NEIGHBOURS)])

    def mahalanobis(transform: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        train = transform(h).double()
        classes, index = y.unique(return_inverse=True)
        means = torch.stack([train[y == label].mean(0) for label in classes])
        covariance = torch.from_numpy(LedoitWolf(store_precision=False).fit(train - means[index]).covariance_)
        root = torch.linalg.cholesky(covariance).inverse().T
        return lambda z: torch.cdist(transform(z).double() @ root, means @ root).amin(1)

    def neighbour(k: int) -> Callable[[Tensor], Tensor]:
        return lambda z: torch.cat([-(part @ bank.T).topk(k).values[:, -1] for part in normalize(z).split(500)])

    return {
        "energy": lambda z: -head.mean(z).logsumexp(1),
        "Mahalanobis": mahalanobis(lambda z: z),
        "Mahalanobis, normalised": mahalanobis(normalize),
        **{f"kNN, k = {k}": neighbour(k) for k in NEIGHBOURS if k < len(bank)},
    }


def laplace(h: Sets, y: Tensor, validation_y: Tensor, head: Head) -> dict[str, Sets]:
    """laplace-torch's Kronecker last layer, with the prior precision from the marginal likelihood or validation."""
    from laplace import Laplace

    linear = nn.Linear(head.loc.shape[1] - 1, len(head.loc))
    linear.load_state_dict({"weight": head.loc[:, :-1], "bias": head.loc[:, -1]})
    model = Laplace(nn.Sequential(nn.Identity(), linear), "classification", "last_layer", "kron")
    with torch.enable_grad():
        model.fit(DataLoader(TensorDataset(h["train"], y), batch_size=512))
        model.optimize_prior_precision(pred_type="glm", method="marglik")

    def logits(z: Tensor) -> Tensor:
        return torch.cat([model(part).detach() for part in z.split(128)]).clamp_min(1e-30).log()

    def on_validation(precision: float) -> float:
        model.prior_precision = precision
        return cross_entropy(logits(h["validation"]), validation_y).item()

    scored = {name: z for name, z in h.items() if name != "train"}
    by_evidence = {name: logits(z) for name, z in scored.items()}
    model.prior_precision = min((10.0**power for power in range(-2, 5)), key=on_validation)
    return {"marginal likelihood": by_evidence, "validation": {name: logits(z) for name, z in scored.items()}}


def vbll(run: Trainer, sets: Mapping[str, Any], h: Sets, validation_y: Tensor) -> Sets:
    """vbll's discriminative layer, trained with the backbone of a fresh `run`, and with its settings.

    Its KL has the weight 1/N. On a frozen backbone's features h, where data are few, validation may lower that.
    """
    tries, untrained = [], run.stepped
    for weight in (1, 0.1, 0.01, 0.001) if run.frozen else (1,):
        with seeded(run.seed, torch.device("cpu")):
            layer = _trained_vbll(run, untrained.train(), weight)
            features = {name: h[name] if run.frozen else untrained.features(data) for name, data in sets.items()}
            probs = {name: [layer.predictive(part, 200) for part in z.split(256)] for name, z in features.items()}
        tries.append({name: torch.cat(parts).clamp_min(1e-30).log() for name, parts in probs.items()})
    return min(tries, key=lambda logits: cross_entropy(logits["validation"], validation_y).item())


@torch.enable_grad()
def _trained_vbll(run: Trainer, bnn: BNN, weight: float) -> Any:
    from vbll import DiscClassification

    settings, width = run.settings, bnn.likelihood.num_outputs
    layer = DiscClassification(bnn.num_features, width, weight / bnn.num_data, parameterization="diagonal")
    head = {"params": layer.parameters(), "lr": settings.head_lr, "weight_decay": 0.0}
    groups = [{"params": bnn.backbone.parameters()}, head]
    optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, WarmCosine(run.num_steps))
    for _ in range(settings.epochs):
        for x, y in run.step_data.train.shuffled(settings.batch_size):
            with torch.autocast("cpu", torch.bfloat16, enabled=bnn.autocast is not None):
                features = bnn.backbone(x if run.augment is None else run.augment(x))
            optimizer.zero_grad()
            layer._get_train_loss_fn(features.float())(y).backward()  # `forward` would also draw predictions
            optimizer.step()
            schedule.step()
    return layer
