"""The `pyro-rfvi` command. Each subcommand imports what it needs when it runs, to keep --help quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from .console import note, without_tracebacks
from .outputs import PREDICTIONS, REPORT, check_out

NETWORK = "resnet18.a1_in1k"


class Task(StrEnum):
    classification = "classification"
    regression = "regression"


class Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with without_tracebacks():
            return super().invoke(ctx)


def _share(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter(f"{value} must lie strictly between 0 and 1.")
    return value


def _mark(value: str | None) -> str | None:
    if value not in (None, ".", ","):
        raise typer.BadParameter(f"{value!r} must be a point or a comma.")
    return value


def _for_tables(help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Tables", **settings)


def _for_images(help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Images", **settings)


Names = list[str] | None
Data = Annotated[Path, Argument(help="A CSV, TSV or Parquet file, or a folder of images.", exists=True)]
Model = Annotated[Path, Argument(help="A file from `fit`.", exists=True, dir_okay=False)]
Out = Annotated[Path, Option(help="The file to write.", dir_okay=False)]
Force = Annotated[bool, Option("--force", help="Replace whatever file is at --out.")]
Seed = Annotated[int, Option(help="Fixes the split, the first weights and the training.", min=0, max=2**32 - 1)]
Epochs = Annotated[int | None, Option(help="By default, chosen from the size of the data.", min=1)]
Rate = Annotated[float | None, Option(help="The share of ordinary inputs to flag; 0.05 by default.", callback=_share)]
Device = Annotated[str | None, _for_images("Such as cpu, cuda:1 or mps; by default a GPU if there is one.")]
Target = Annotated[str | None, _for_tables("The column to predict.", metavar="COLUMN")]
Encoding = Annotated[str, _for_tables("The file's text encoding, such as cp1252.")]
Decimal = Annotated[str | None, _for_tables("A comma for 1.234,5 or a point for 1,234.5.", callback=_mark)]
DateFormat = Annotated[str | None, _for_tables("Such as %d/%m/%Y; needed unless the year comes first.")]
Missing = Annotated[Names, _for_tables("Another way to write a missing value, such as -999.", metavar="TEXT")]

app = typer.Typer(cls=Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Honest uncertainty for any PyTorch network, by function-space variational inference on Pyro."""


@app.command()
def fit(
    data: Data,
    out: Out,
    target: Target = None,
    task: Annotated[Task | None, _for_tables("Needed if the target is a few whole numbers.")] = None,
    ids: Annotated[
        Names, _for_tables("Copy it to predictions; do not learn from it.", "--id", metavar="COLUMN")
    ] = None,
    ignore: Annotated[Names, _for_tables("Leave it out.", metavar="COLUMN")] = None,
    category: Annotated[Names, _for_tables("Read it as categories, exactly as written.", metavar="COLUMN")] = None,
    number: Annotated[Names, _for_tables("Read it as numbers.", metavar="COLUMN")] = None,
    group: Annotated[
        str | None,
        _for_tables("Rows that share its value, such as a patient, are held out together.", metavar="COLUMN"),
    ] = None,
    time: Annotated[
        str | None, _for_tables("Dates or numbers: the latest rows are held out.", metavar="COLUMN")
    ] = None,
    weight: Annotated[str | None, _for_tables("How much each row counts.", metavar="COLUMN")] = None,
    missing: Missing = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    encoding: Encoding = "utf-8",
    network: Annotated[str, _for_images("A pretrained timm model, downloaded on first use.")] = NETWORK,
    fine_tune: Annotated[bool, _for_images("Train the whole network; slow without a GPU.", "--fine-tune")] = False,
    checkpoint: Annotated[Path | None, _for_images("A folder to resume from if stopped.", file_okay=False)] = None,
    device: Device = None,
    epochs: Epochs = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Train a model on a table, or on a folder that has a subfolder of images for each class."""
    check_out(out, data, force=force)
    chosen = {"id": ids, "ignore": ignore, "category": category, "number": number}
    roles = {name: role for role, names in chosen.items() for name in names or ()}
    if data.is_dir() and (target or task or roles or group or time or weight):
        raise typer.BadParameter(f"{data} is a folder of images, which has no columns: leave out the table's options.")
    if data.is_file() and (network != NETWORK or fine_tune or checkpoint):
        raise typer.BadParameter(f"--network, --fine-tune and --checkpoint are for images, and {data} is a file.")
    if data.is_file() and target is None:
        raise typer.BadParameter(f"Name the column of {data} to predict.", param_hint="--target")

    from ..files import save
    from . import devices
    from .cells import Spelling
    from .fit import fit_images, fit_table
    from .rows import RowColumns
    from .training_table import TrainingTable

    if target is None:
        options = {"checkpoint": checkpoint, "device": devices.for_images(device)}
        model, summary = fit_images(data, network, fine_tune, seed, epochs, **options)
    else:
        devices.for_tables(device)
        spelling = Spelling(encoding, decimal, date_format, missing or ())
        table = TrainingTable.read(data, target, task, roles, RowColumns(group, time, weight), spelling)
        model, summary = fit_table(table, spelling, seed, epochs)
    save(model, out)
    typer.echo("\n".join(summary))
    note(f"Saved {out}")


@app.command()
def predict(
    model: Model,
    data: Data,
    out: Out,
    level: Annotated[float, _for_tables("The share of targets that an interval holds.", callback=_share)] = 0.95,
    rate: Rate = None,
    missing: Missing = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    encoding: Encoding = "utf-8",
    device: Device = None,
    force: Force = False,
) -> None:
    """Write a CSV file with one row for each input: the answer, how sure it is, and how novel the input is."""
    check_out(out, model, data, force=force, earlier=PREDICTIONS)

    from ..files import load
    from . import predictions
    from .cells import Spelling
    from .inputs import read_examples

    examples = read_examples(load(model), data, Spelling(encoding, decimal, date_format, missing or ()), labelled=False)
    p = predictions.predict(examples, device)
    table = predictions.tabulate(p, examples.classes, level, predictions.choose_rate(p, rate))
    _write(out, predictions.as_csv(examples.ids, table))
    typer.echo(f"{table['is_novel'].sum()} of {len(table)} inputs are flagged as novel.")


@app.command()
def report(
    model: Model,
    data: Data,
    out: Out,
    target: Annotated[str | None, _for_tables("The true answers; by default, as in `fit`.", metavar="COLUMN")] = None,
    rate: Rate = None,
    missing: Missing = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    encoding: Encoding = "utf-8",
    device: Device = None,
    force: Force = False,
) -> None:
    """Write one HTML page on test data: metrics, plots, and the least certain and most novel examples."""
    check_out(out, model, data, force=force, earlier=REPORT)

    from ..files import load
    from .cells import Spelling
    from .inputs import read_examples
    from .report import Report

    fitted, spelling = load(model), Spelling(encoding, decimal, date_format, missing or ())
    page = Report.of(read_examples(fitted, data, spelling, labelled=True, target=target), rate, device)
    _write(out, page.html(model.name, data.resolve().name))
    typer.echo(page.text())


@app.command()
def demo(
    out: Annotated[Path, Option(help="Where to save the picture.", dir_okay=False)] = Path("demo.png"),
    seed: Seed = 0,
    epochs: Epochs = None,
) -> None:
    """Train on the handwritten digits 0 to 6, then see who notices 7, 8 and 9. It downloads nothing."""
    from matplotlib.backend_bases import FigureCanvasBase

    from .demo import compare

    formats = FigureCanvasBase.get_supported_filetypes()
    if out.suffix[1:].lower() not in formats:
        raise typer.BadParameter(f"{out} needs a picture's suffix, such as .png, .svg or .pdf.", param_hint="--out")
    check_out(out, force=True)
    comparison = compare(seed, epochs)
    typer.echo(comparison.table())
    comparison.figure().savefig(out, dpi=110)
    note(f"Saved {out}")


def _write(out: Path, text: str) -> None:
    from ..saving.container import write_atomically

    write_atomically(out, text.encode("utf-8", "backslashreplace"))  # a file's name need not be valid text
    note(f"Saved {out}")
