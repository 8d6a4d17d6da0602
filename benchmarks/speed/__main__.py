"""`python -m benchmarks.speed` prints the table. Run it on an idle machine, with the `bench` extra installed."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from pyro_rfvi.training.hardware import choose_device

from . import fits, predictions, scale, steps
from .timing import Stage

PARTS = {
    "step": steps.large,
    "small-step": steps.small,
    "predict": predictions.whole_network,
    "peers": predictions.cached_features,
    "entry-points": predictions.entry_points,
    "fit": fits.cnn,
    "auto": fits.auto,
    "frozen": fits.frozen,
    "ensemble": fits.ensemble,
    "classes": scale.many_classes,
    "rows": scale.many_rows,
}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}; by default all.")] = None,
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder with Fashion-MNIST; by default it is downloaded.")] = None,
    quick: Annotated[bool, typer.Option(help="Tiny sizes, to check that the command runs.")] = False,
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"{sorted(unknown)} are not among {list(PARTS)}.")
    stage = Stage(choose_device(device, torch.empty(0)), data, quick)
    print(f"torch {torch.__version__}, {stage.device}, {torch.get_num_threads()} threads\n")
    print("| What | Against | Ours | Theirs | Ratio | Target |\n|---|---|---|---|---|---|")
    for part in parts or PARTS:
        torch.manual_seed(0)
        for row in PARTS[part](stage):
            print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
