"""The report: metrics, plots and examples on one self-contained page. Users' text never enters a plot."""

import base64
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch
from matplotlib.figure import Figure

from ..data import ImageFolder
from ..data.images import open_image
from ..evaluation import plots
from ..evaluation.evaluate import classwise_gaps, example_scores, summarise
from .console import listed, note
from .inputs import ModelInputs, fingerprint
from .predictions import answer

LEVEL = 0.95
EXAMPLES_SHOWN = 12

METRICS = {
    "accuracy": ("Accuracy", ".1%", "The share of answers that are right."),
    "nll": ("Log loss", ".3f", "Minus the log probability of the true answers. Lower is better."),
    "ece": ("Calibration error", ".1%", "The gap between confidence and accuracy. Lower is better."),
    "classwise_ece": ("Class-wise error", ".1%", "The gap between each class's probability and its true rate."),
    "brier": ("Brier score", ".3f", "The squared error of the probabilities. Lower is better."),
    "selective_auc": ("Selective accuracy", ".1%", "Accuracy when the least sure answers are withheld, on average."),
    "rmse": ("RMSE", ".4g", "The typical error, in the target's units."),
    "crps": ("CRPS", ".4g", "The error of the whole distribution, in the target's units."),
    "coverage": ("Coverage", ".1%", "The share of targets inside their 95% intervals."),
}


class Report:
    """What a model made of N inputs. It says its cautions on stderr as well.

    `table` has the answers as `predict` writes them, and the `truth`. `scored` is its rows whose true answer the model
    could have given, with the prediction `scored_p` and the targets `scored_y`.
    """

    def __init__(self, inputs: ModelInputs, rate: float | None, device: str | None) -> None:
        self.inputs, classes = inputs, inputs.classes
        self.p, self.rate, self.table = answer(inputs, LEVEL, rate, device)
        self.table["truth"] = inputs.truth.to_numpy()
        self.scored = self.table[self.table["truth"].notna() if classes is None else self.table["truth"].isin(classes)]
        truth = self.scored["truth"]
        p = self.scored_p = self.p.take(torch.tensor(truth.index.to_numpy()))
        y = self.scored_y = torch.tensor(truth.to_numpy() if classes is None else pd.Index(classes).get_indexer(truth))
        self.metrics = summarise(example_scores(p, y), classwise_gaps(p, y)) if len(y) else {}
        self.cautions = self._cautions()
        for caution in self.cautions:
            note(f"Warning: {caution}")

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
            plots=self._plots().items(),
            classes=self._classes(),
            galleries={title: [self._card(row) for row in rows] for title, rows in self._galleries().items() if rows},
        )

    def _cautions(self) -> list[str]:
        truth, cautions = self.table["truth"], []
        if fingerprint(self.inputs.x) == self.inputs.metadata.get("fingerprint"):
            cautions.append("These are the training data, so the figures flatter the model. Report on other data.")
        if truth.isna().all():
            return [*cautions, "These data have no true answers, so there are no metrics."]
        if weight := self.inputs.metadata.get("weight"):
            cautions.append(f"The metrics count each row once, whereas training weighted the rows by {weight!r}.")
        if truth.isna().any():
            cautions.append(f"The metrics leave out {truth.isna().sum()} rows that have no true answer.")
        if len(unknown := truth.drop(self.scored.index).dropna()):
            cautions.append(
                f"The metrics leave out {len(unknown)} examples of classes that the model does not know: "
                f"{listed(unknown.unique())}."
            )
        return cautions

    def _plots(self) -> dict[str, str]:
        pictures, pair = {}, (self.scored_p, self.scored_y)
        if self.metrics:
            pictures["Is the confidence honest?"] = _drawn(plots.reliability, *pair)
            if self.inputs.classes is None:
                pictures["How close are the predictions?"] = _drawn(plots.errors, *pair)
            else:
                pictures["Are the surest answers the best?"] = _drawn(plots.accuracy_coverage, *pair)
        pictures["How novel are the inputs?"] = _drawn(plots.novelty, self.p, rate=self.rate, label="these data")
        return pictures

    def _classes(self) -> list[dict[str, Any]]:
        """A row for each true class, the worst first."""
        if self.inputs.classes is None:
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
        table, scored = self.table, self.scored
        if self.inputs.classes is None:
            uncertainty = table["std"]
            missed = scored[~scored["truth"].between(scored["low"], scored["high"])]
            mistakes = (missed["truth"] - missed["mean"]).abs() / missed["std"]
        else:
            uncertainty, mistakes = -table["probability"], scored["probability"][scored["label"] != scored["truth"]]
        scores = {"Least certain": uncertainty, "Most novel": table["novelty"], "Surest mistakes": mistakes}
        return {title: list(score.nlargest(EXAMPLES_SHOWN).index) for title, score in scores.items()}

    def _card(self, row: int) -> dict[str, Any]:
        x, card = self.inputs.x, {**self.table.iloc[row]}
        if self.inputs.classes is None:
            card |= {name: _rounded(card[name], card["std"]) for name in ("mean", "low", "high")}
        return card | {
            "truth": None if pd.isna(card["truth"]) else card["truth"],
            "ids": self.inputs.ids.iloc[row].to_dict(),
            "cells": self.inputs.cells.iloc[row].to_dict(),
            "picture": _thumbnail(x.paths[row]) if isinstance(x, ImageFolder) else None,
        }


def _rounded(value: float, std: float) -> str:
    """With as many digits as its uncertainty supports."""
    return f"{round(float(value), 2 - math.floor(math.log10(std))):.15g}"


def _drawn(plot: Callable[..., object], *arguments: object, **options: object) -> str:
    figure, file = Figure((4, 3.2), layout="constrained"), io.BytesIO()
    plot(*arguments, **options, ax=figure.subplots())
    figure.savefig(file, format="png", dpi=180, metadata={"Software": None})
    return _address(file, "png")


def _thumbnail(path: Path) -> str:
    image, file = open_image(path), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(file, "jpeg", quality=80)
    return _address(file, "jpeg")


def _address(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
