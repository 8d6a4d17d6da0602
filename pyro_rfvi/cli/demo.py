"""`pyro-rfvi demo`: a plain network against `fit`'s default method, on digits of which some are never shown.

Nothing here is tuned. The last three digits are left out, and every setting is `fit`'s default.
"""

import copy
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure, SubFigure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor

from ..evaluation import evaluate, plots
from ..models import BNN
from ..networks import small_cnn
from ..runtime import seeded
from ..training import fit

NUM_KNOWN = 7
PLAIN, CALIBRATED, OURS = "Plain network (MAP)", "MAP + calibrate()", "Ours: fit()'s default"
COLUMNS = {
    "accuracy": "accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "auroc_entropy_unseen": "AUROC, entropy",
    "auroc_unseen": "AUROC, novelty",
}


@dataclass(frozen=True)
class Comparison:
    """The trained models by name, the test images x of the known digits y, and the images of unseen ones."""

    models: dict[str, BNN]
    x: Tensor
    y: Tensor
    unseen: Tensor

    def table(self) -> str:
        ours = self.models[OURS]
        lines = [
            f"A small CNN, trained on {ours.num_data} images of the digits 0-6 (seed {ours.recipe['seed']}).",
            f"Tested on {len(self.y)} others, and on {len(self.unseen)} images of the unseen digits 7-9.",
            "",
            " " * 22 + "".join(title.rjust(max(len(title), 6) + 2) for title in COLUMNS.values()),
        ]
        for name, model in self.models.items():
            scores = evaluate(model, (self.x, self.y), ood={"unseen": self.unseen})
            cells = {key: f"{scores[key]:.3f}" for key in COLUMNS} | ({"auroc_unseen": "-"} if name == PLAIN else {})
            lines.append(f"{name:22}" + "".join(cells[key].rjust(max(len(COLUMNS[key]), 6) + 2) for key in COLUMNS))
        lines += [
            "",
            "Row 2 is row 1's network with a temperature and our novelty score.",
            f'Row 3 is method="{ours.recipe["method"]}" from the same first weights, calibrated likewise.',
            "AUROC is the chance that an unseen digit scores as more novel than a known one.",
            f"One mistake moves accuracy by {1 / len(self.y):.3f}; try --seed to see which gaps are noise.",
        ]
        return "\n".join(lines)

    def figure(self) -> Figure:
        figure = Figure(figsize=(11, 5.6), layout="constrained")
        layout = figure.add_gridspec(2, 1, height_ratios=(2, 1))
        top, bottom = map(figure.add_subfigure, (layout[0], layout[1]))
        for ax, (name, model) in zip(top.subplots(1, 3), self.models.items(), strict=True):
            known, unseen = model.predict(self.x), model.predict(self.unseen)
            ood = {"unseen 7-9": unseen}
            if name == PLAIN:
                log = bool(known.entropy.all() & unseen.entropy.all())
                plots.novelty(known, ood, label="known 0-6", log=log, ax=ax).set_xlabel("Entropy")
            else:
                plots.novelty(known, ood, label="known 0-6", rate=0.05, ax=ax)
            ax.set_title(name)
        self._show_examples(bottom)
        return figure

    def _show_examples(self, figure: SubFigure) -> None:
        images = self.unseen[:12]
        plain = self.models[PLAIN].predict(images)
        rows = {"Plain network says": [(f"{k} ({p:.0%})", "black") for p, k in zip(*plain.probs.max(-1), strict=True)]}
        for name in (CALIBRATED, OURS):
            flags = self.models[name].predict(images).is_novel(0.05)
            rows[name] = [("novel", "tab:green") if flag else ("missed", "tab:red") for flag in flags]
        figure.suptitle("The first 12 unseen digits in the data set")
        ax = figure.subplots()
        ax.set(xlim=(-2.6, 11.6), ylim=(1.5, -0.45))
        ax.set_axis_off()
        for column, image in enumerate(images):
            ax.imshow(image[0].numpy(), cmap="gray_r", extent=(column - 0.4, column + 0.4, 0.4, -0.4))
        for row, (name, cells) in enumerate(rows.items()):
            ax.text(-0.7, 0.7 + 0.3 * row, name, ha="right", fontsize=9)
            for column, (text, colour) in enumerate(cells):
                ax.text(column, 0.7 + 0.3 * row, text, color=colour, ha="center", fontsize=9)


def compare(seed: int = 0, epochs: int | None = None) -> Comparison:
    """Train both methods from the same weights, on the same split and for as long."""
    pixels, labels = load_digits(return_X_y=True)
    images, digits = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(labels)
    known = digits < NUM_KNOWN
    x, x_test, y, y_test = train_test_split(
        images[known], digits[known], test_size=0.3, stratify=digits[known], random_state=seed
    )
    with seeded(seed, images.device):
        network = small_cnn(NUM_KNOWN, image_size=8)
    calibrated = fit(network, (x, y), method="map", epochs=epochs, seed=seed, device="cpu")
    plain = copy.deepcopy(calibrated)
    plain.calibration.expire()
    ours = fit(network, (x, y), epochs=epochs, seed=seed, device="cpu")
    return Comparison({PLAIN: plain, CALIBRATED: calibrated, OURS: ours}, x_test, y_test, images[~known])
