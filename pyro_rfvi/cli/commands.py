"""The `pyro-rfvi` command. Whatever loads pandas, scikit-learn, DuckDB or matplotlib waits, so --help is quick."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..files import save
from .console import WithoutTracebacks, announce_device, note
from .outputs import PREDICTIONS, REPORT, check_out, write_out

NETWORK = "resnet18.a1_in1k"


class Task(StrEnum):
    classification = "classification"
    regression = "regression"


def _share(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise typer.BadParameter(f"{value} must lie strictly between 0 and 1.")
    return value


def _mark(value: str | None) -> str | None:
    if value not in (None, ".", ","):
        raise typer.BadParameter(f"{value!r} must be a point or a comma.")
    return value


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


_for_tables, _for_images = partial(_option, "Tables"), partial(_option, "Images")
_column = partial(_for_tables, metavar="COLUMN")

Names = list[str] | None
Data = Annotated[Path, Argument(help="A CSV, TSV or Parquet file, or a folder of images.", exists=True)]
Model = Annotated[Path, Argument(help="A file from `fit`.", exists=True, dir_okay=False)]
Out = Annotated[Path, Option(help="The file to write.", dir_okay=False)]
Force = Annotated[bool, Option("--force", help="Replace whatever file is at --out.")]
Seed = Annotated[int, Option(help="Fixes the split, the first weights and the training.", min=0, max=2**32 - 1)]
Epochs = Annotated[int | None, Option(help="By default, chosen from the size of the data.", min=1)]
Rate = Annotated[float | None, Option(help="The false alarm rate of is_novel; 0.05 by default.", callback=_share)]
Device = Annotated[str | None, _for_images("Such as cpu, cuda:1 or mps; by default a GPU if there is one.")]
Target = Annotated[str | None, _column("The column to predict.")]
Encoding = Annotated[str, _for_tables("The file's text encoding, such as cp1252.")]
Decimal = Annotated[str | None, _for_tables("A comma for 1.234,5 or a point for 1,234.5.", callback=_mark)]
DateFormat = Annotated[str | None, _for_tables("Such as %d/%m/%Y; needed unless the year comes first.")]
Missing = Annotated[Names, _for_tables("Another way to write a missing value, such as -999.", metavar="TEXT")]

app = typer.Typer(cls=WithoutTracebacks, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Honest uncertainty for any PyTorch network, by function-space variational inference on Pyro."""


@app.command()
def fit(
    data: Data,
    out: Out,
    target: Target = None,
    task: Annotated[Task | None, _for_tables("Needed if the target is a few whole numbers.")] = None,
    ids: Annotated[Names, _column("Copy it to predictions; do not learn from it.", "--id")] = None,
    ignore: Annotated[Names, _column("Leave it out.")] = None,
    category: Annotated[Names, _column("Read it as categories, exactly as written.")] = None,
    number: Annotated[Names, _column("Read it as numbers.")] = None,
    group: Annotated[
        str | None, _column("Rows that share its value, such as a patient, are held out together.")
    ] = None,
    time: Annotated[str | None, _column("Dates or numbers: the latest rows are held out.")] = None,
    weight: Annotated[str | None, _column("How much each row counts.")] = None,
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

    from .cells import Spelling
    from .fit import fit_images, fit_table
    from .training_table import RowColumns, TrainingTable

    chosen_device = announce_device(device, for_images=target is None)
    if target is None:
        options = {"seed": seed, "epochs": epochs, "checkpoint": checkpoint, "device": chosen_device}
        model, summary = fit_images(data, network, fine_tune, **options)
    else:
        spelling = Spelling(encoding, decimal, date_format, missing or ())
        table = TrainingTable(data, target, task, roles, RowColumns(group, time, weight), spelling)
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

    from .cells import Spelling
    from .inputs import read_inputs
    from .predictions import answer, as_csv

    inputs = read_inputs(model, data, Spelling(encoding, decimal, date_format, missing or ()), labelled=False)
    _, _, table = answer(inputs, level, rate, device)
    write_out(out, as_csv(inputs.ids, table))
    typer.echo(f"{table['is_novel'].sum()} of {len(table)} inputs are flagged as novel.")


@app.command()
def report(
    model: Model,
    data: Data,
    out: Out,
    target: Annotated[str | None, _column("The true answers; by default, as in `fit`.")] = None,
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

    from .cells import Spelling
    from .inputs import read_inputs
    from .report import Report

    spelling = Spelling(encoding, decimal, date_format, missing or ())
    page = Report(read_inputs(model, data, spelling, labelled=True, target=target), rate, device)
    write_out(out, page.html(model.name, data.resolve().name))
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
