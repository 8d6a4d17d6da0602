"""The `pyro-rfvi` command."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Honest uncertainty for any PyTorch network, by function-space variational inference on Pyro."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to save the picture.", dir_okay=False)] = Path("demo.png"),
    seed: Annotated[
        int, typer.Option(help="Fixes the split, the first weights and the training.", min=0, max=2**32 - 1)
    ] = 0,
    epochs: Annotated[int | None, typer.Option(help="By default, as many as `fit` chooses.", min=1)] = None,
) -> None:
    """Train on the handwritten digits 0 to 6, then see who notices 7, 8 and 9. It downloads nothing."""
    from matplotlib.backend_bases import FigureCanvasBase

    from .demo import compare

    formats = FigureCanvasBase.get_supported_filetypes()
    if out.suffix[1:].lower() not in formats:
        raise typer.BadParameter(f"{out} needs a picture's suffix, such as .png, .svg or .pdf.", param_hint="--out")
    if not out.parent.is_dir():
        raise typer.BadParameter(f"The folder {out.parent} does not exist.", param_hint="--out")
    comparison = compare(seed, epochs)
    typer.echo(comparison.table())
    comparison.figure().savefig(out, dpi=110)
    typer.echo(f"Saved {out}", err=True)
