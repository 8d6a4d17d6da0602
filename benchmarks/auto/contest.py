"""One seed of one task: train everybody, and score them alike."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyro_rfvi import baselines
from pyro_rfvi.distributions import Head
from pyro_rfvi.evaluation import metrics
from pyro_rfvi.runtime.modes import seeded
from pyro_rfvi.training import Trainer, prepare
from pyro_rfvi.training.recipes import auto

from ..running import Row, cached
from . import rivals
from .tasks import Task

AUTO, BY_ENTROPY, MAP_AS_AUTO = "auto", "without the joint score: entropy", "MAP, given auto's calibration and score"
ABLATIONS = {
    "without the trajectory prior": auto.on_corruptions,
    "without the input contexts": auto.on_the_trajectory,
}
OURS = (AUTO, *ABLATIONS, BY_ENTROPY, MAP_AS_AUTO)


class Contest:
    """The `folder` keeps our runs and the rivals' scores, so that a stopped contest does not train them again."""

    def __init__(self, task: Task, seed: int, folder: Path) -> None:
        self.task, self.folder, self.options = task, folder, {**task.options, "seed": seed, "device": "cpu"}
        with seeded(seed, torch.device("cpu")):
            self.network = task.build()
        self.run = prepare(self.network, task.train, **self.options).resume(folder / "phase-one")
        self.validation = self.run.splits.check_held_out()
        self.sets = {"validation": self.validation.data, "test": task.test, **task.ood}
        self.y = self.run.bnn.batches(task.test).targets()

    @torch.no_grad()
    def rows(self) -> dict[str, Row]:
        """Each contender's scores."""
        plain, predictions = self._branch("MAP", None)
        rows = cached(self.folder / "rivals.json", partial(self._rivals, plain, predictions))
        rows[MAP_AS_AUTO] = self._ours(predictions)
        for name, priors in ABLATIONS.items() if self.task.with_peers and not self.run.frozen else ():
            rows[name] = self._ours(self._branch(name, priors)[1])
        ours, predictions = self._branch(AUTO, self.run.recipe.priors)
        kept = [f.__name__ for prior in ours.bnn.priors for f in getattr(prior.context, "corruptions", ())]
        rows[AUTO] = self._ours(predictions) | {"corruptions": kept}
        return rows | {BY_ENTROPY: self._detection({name: p.entropy for name, p in predictions.items()})}

    def _branch(self, name: str, priors: Any) -> tuple[Trainer, dict[str, Any]]:
        """A run that leaves "auto" where its priors begin, and its calibrated predictions."""
        self.run.run(until=self.run.switch_step // self.run.steps_per_epoch)
        run = self.run.branch(replace(self.run.recipe, priors=priors)).resume(self.folder / name).run()
        bnn = run.finish()
        return run, {key: bnn.predict(examples) for key, examples in self.sets.items()}

    def _ours(self, predictions: Mapping[str, Any]) -> Row:
        p = predictions["test"]
        row = self._fit(p.probs.clamp_min(1e-30).log()) | self._detection(
            {k: q.novelty for k, q in predictions.items()}
        )
        row["sets"] = p.sets(0.9).gather(1, self.y[:, None]).float().mean().item()
        return row | ({"flagged": p.is_novel(0.05).float().mean().item()} if len(self.validation) >= 19 else {})

    def _rivals(self, plain: Trainer, predictions: Mapping[str, Any]) -> dict[str, Row]:
        train, y = plain.stepped.read(plain.step_data.train.data)
        h = {"train": train.features, **{name: p.features for name, p in predictions.items()}}
        head, held_out = Head(plain.bnn.posterior.loc.detach()), self.validation.targets
        known = torch.cat([h["train"], h["validation"]])
        logits = {"MAP": {name: head.mean(h[name]) for name in self.sets}}
        scores = {
            f"MAP, {label}": {name: score(h[name]) for name in ("test", *self.task.ood)}
            for label, score in rivals.feature_scores(known, torch.cat([y, held_out]), head).items()
        }
        if self.task.with_peers:
            logits |= {f"laplace-torch, {how}": f for how, f in rivals.laplace(h, y, held_out, head).items()}
            untrained = prepare(self.network, self.task.train, method="map", **self.options)
            logits["vbll"] = rivals.vbll(untrained, self.sets, h, held_out)
            sngp = baselines.sngp(self.network, self.task.train, calibrate=False, progress=False, **self.options)
            theirs = {name: sngp.predict(examples) for name, examples in self.sets.items()}
            logits["SNGP"] = {name: p.probs.clamp_min(1e-30).log() for name, p in theirs.items()}
            scores["SNGP, variance"] = {name: p.variance[0].mean(-1) for name, p in theirs.items()}
        logits |= {f"{name} + temperature": rivals.tempered(f, held_out) for name, f in logits.items()}
        rows = {name: self._detection(values) for name, values in scores.items()}
        for name, f in logits.items():
            entropy = {key: torch.special.entr(values.double().softmax(1)).sum(1) for key, values in f.items()}
            rows[name] = self._fit(f["test"]) | self._detection(entropy)
        return rows

    def _fit(self, logits: Tensor) -> Row:
        confidence, label = logits.softmax(1).max(1)
        return {
            "accuracy": (label == self.y).float().mean().item(),
            "nll": torch.nn.functional.cross_entropy(logits.double(), self.y).item(),
            "ece": metrics.ece(confidence, label == self.y),
        }

    def _detection(self, scores: Mapping[str, Tensor]) -> Row:
        return {name: metrics.auroc(scores["test"], scores[name]) for name in self.task.ood}
