"""The report: metrics, plots and examples on one self-contained page. Users' text never enters a plot."""

import base64
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import jinja2
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..data.folders import ImageFolder
from ..data.images import open_image
from ..evaluation import plots
from ..evaluation.evaluate import classwise_gaps, example_scores, summarise
from . import predictions
from .console import listed, note
from .inputs import Examples, fingerprint

LEVEL = 0.95
EXAMPLES_SHOWN = 12

METRICS = {
    "accuracy": ("Accuracy", ".1%", "The share of answers that are right."),
    "nll": ("Log loss", ".3f", "The surprise at the true answers, in nats. Lower is better."),
    "ece": ("Calibration error", ".1%", "The gap between confidence and accuracy. Lower is better."),
    "classwise_ece": ("Class-wise error", ".1%", "The gap between each class's probability and its true rate."),
    "brier": ("Brier score", ".3f", "The squared error of the probabilities. Lower is better."),
    "selective_auc": ("Selective accuracy", ".1%", "Accuracy when the least sure answers are withheld, on average."),
    "rmse": ("RMSE", ".4g", "The typical error, in the target's units."),
    "crps": ("CRPS", ".4g", "The error of the whole distribution, in the target's units."),
    "coverage": ("Coverage", ".1%", "The share of targets inside their 95% intervals."),
}


@dataclass(frozen=True)
class Report:
    """What a model made of N examples.

    :param table: the answers, as `predict` writes them, with a column `truth`.
    """

    examples: Examples
    p: Any
    table: pd.DataFrame
    rate: float

    @classmethod
    def of(cls, examples: Examples, rate: float | None, device: str | None) -> Self:
        p = predictions.predict(examples, device)
        rate = predictions.choose_rate(p, rate)
        table = predictions.tabulate(p, examples.classes, LEVEL, rate)
        report = cls(examples, p, table.assign(truth=examples.truth.to_numpy()), rate)
        for caution in report.cautions:
            note(f"Warning: {caution}")
        return report

    def text(self) -> str:
        """The metrics, one to a line."""
        return "\n".join(f"{name}\t{value:.6g}" for name, value in {"examples": len(self.p), **self.metrics}.items())

    def html(self, model_name: str, data_name: str) -> str:
        source = Path(__file__).with_name("report.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        return template.render(
            model_name=model_name,
            data_name=data_name,
            size=len(self.p),
            cautions=self.cautions,
            metrics=[(*METRICS[name], value) for name, value in self.metrics.items()],
            flagged=self.table["is_novel"].mean(),
            rate=self.rate,
            plots=[(title, _drawn(draw)) for title, draw in self._plots().items()],
            classes=self._classes(),
            galleries={title: [self._card(row) for row in rows] for title, rows in self._galleries().items() if rows},
        )

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Those of `evaluate`, without a second pass through the network."""
        if self._scored.empty:
            return {}
        p, y = self._scored_pair
        return summarise(example_scores(p, y), classwise_gaps(p, y))

    @cached_property
    def cautions(self) -> list[str]:
        truth, cautions = self.table["truth"], []
        if fingerprint(self.examples.x) == self.examples.metadata.get("fingerprint"):
            cautions.append("These are the training data, so the figures flatter the model. Report on other data.")
        if truth.isna().all():
            return [*cautions, "These data have no true answers, so there are no metrics."]
        if weight := self.examples.metadata.get("weight"):
            cautions.append(f"The metrics count each row once, whereas training weighted the rows by {weight!r}.")
        if truth.isna().any():
            cautions.append(f"The metrics leave out {truth.isna().sum()} rows that have no true answer.")
        if len(foreign := truth.drop(self._scored.index).dropna()):
            cautions.append(
                f"The metrics leave out {len(foreign)} examples of classes that the model does not know: "
                f"{listed(foreign.unique())}."
            )
        return cautions

    @cached_property
    def _scored(self) -> pd.DataFrame:
        """The rows of `table` whose true answer the model could have given."""
        truth, classes = self.table["truth"], self.examples.classes
        return self.table[truth.notna() if classes is None else truth.isin(classes)]

    @cached_property
    def _scored_pair(self) -> tuple[Any, Tensor]:
        """The prediction for those rows, and their targets."""
        rows, truth, classes = self._scored.index.to_numpy(), self._scored["truth"], self.examples.classes
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        y = truth.to_numpy() if classes is None else pd.Index(classes).get_indexer(truth)
        return self.p.concatenate([self.p[run[0] : run[-1] + 1] for run in runs]), torch.tensor(y)

    def _plots(self) -> dict[str, partial[Any]]:
        novelty = {"How novel are the inputs?": partial(plots.novelty, self.p, rate=self.rate, label="these data")}
        if self._scored.empty:
            return novelty
        second = (
            {"How close are the predictions?": partial(plots.errors, *self._scored_pair)}
            if self.examples.classes is None
            else {"Are the surest answers the best?": partial(plots.accuracy_coverage, *self._scored_pair)}
        )
        return {"Is the confidence honest?": partial(plots.reliability, *self._scored_pair), **second, **novelty}

    def _classes(self) -> list[dict[str, Any]]:
        """A row for each true class, the worst first."""
        if self.examples.classes is None:
            return []
        rows = [
            {
                "name": name,
                "size": len(labels),
                "accuracy": (labels == name).mean(),
                "mistaken_for": next(iter(labels[labels != name].mode()), ""),
            }
            for name, labels in self.table.groupby("truth")["label"]
        ]
        return sorted(rows, key=lambda row: row["accuracy"])

    def _galleries(self) -> dict[str, list[int]]:
        table, scored = self.table, self._scored
        if self.examples.classes is None:
            doubt = table["std"]
            missed = scored[~scored["truth"].between(scored["low"], scored["high"])]
            blame = (missed["truth"] - missed["mean"]).abs() / missed["std"]
        else:
            doubt, blame = -table["probability"], scored["probability"][scored["label"] != scored["truth"]]
        scores = {"Least certain": doubt, "Most novel": table["novelty"], "Surest mistakes": blame}
        return {title: list(score.nlargest(EXAMPLES_SHOWN).index) for title, score in scores.items()}

    def _card(self, row: int) -> dict[str, Any]:
        x, answer = self.examples.x, self.table.iloc[row]
        is_image = isinstance(x, ImageFolder)
        shown = {**answer, "truth": None if pd.isna(answer["truth"]) else answer["truth"]}
        if self.examples.classes is None:
            shown |= {name: _rounded(answer[name], answer["std"]) for name in ("mean", "low", "high")}
        return {
            **shown,
            "ids": self.examples.ids.iloc[row].to_dict(),
            "picture": _thumbnail(x.paths[row]) if is_image else None,
            "cells": {} if is_image else self.examples.cells.iloc[row].to_dict(),
        }


def _rounded(value: float, std: float) -> str:
    """With as many digits as its uncertainty supports."""
    return f"{round(float(value), 2 - math.floor(math.log10(std))):.15g}"


def _drawn(draw: Callable[..., Any]) -> str:
    figure, file = Figure((4, 3.2), layout="constrained"), io.BytesIO()
    draw(ax=figure.subplots())
    figure.savefig(file, format="png", dpi=180, metadata={"Software": None})
    return _address(file, "png")


def _thumbnail(path: Path) -> str:
    image, file = open_image(path), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(file, "jpeg", quality=80)
    return _address(file, "jpeg")


def _address(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
