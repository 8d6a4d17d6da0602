"""Run the tasks, and print for each a table of "auto", the best rival for each column, and the ablation."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from .. import running
from ..running import Row
from .contest import AUTO, OURS, Contest
from .tasks import TASKS, Task

TITLES = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "sets": "`sets(0.9)`", "flagged": "`is_novel(0.05)`"}


def table(seeds: Sequence[Mapping[str, Row]], everybody: bool) -> str:
    """Means ± standard deviations over the seeds. An OOD set's column is the AUROC."""
    first = seeds[0]
    columns = ["accuracy", "nll", "ece", *(key for key in first[AUTO] if ":" in key)]

    def values(name: str, key: str) -> list[float]:
        return [rows[name][key] for rows in seeds]

    def cell(name: str, key: str) -> str:
        if key not in first[name]:
            return ""
        spread = f" ± {statistics.stdev(values(name, key)):.4f}" if len(seeds) > 1 else ""
        return f"{statistics.mean(values(name, key)):.4f}{spread}"

    def best_rival(key: str) -> str:
        names = [name for name in first if name not in OURS and key in first[name]]
        return (min if key in ("nll", "ece") else max)(names, key=lambda name: statistics.mean(values(name, key)))

    shown = list(first) if everybody else ["MAP + temperature"]
    best = {key: best_rival(key) for key in columns}
    lines = [
        ["", *(TITLES.get(key, key) for key in columns)],
        ["---"] * (len(columns) + 1),
        *([name, *(cell(name, key) for key in columns)] for name in shown if name not in OURS),
        ["Best rival", *(f"{cell(name, key)} ({name})" for key, name in best.items())],
        *([name, *(cell(name, key) for key in columns)] for name in OURS if name in first),
    ]
    rates = [f"{TITLES[key]}: {cell(AUTO, key)}" for key in ("sets", "flagged") if key in first[AUTO]]
    kept = [rows[AUTO]["corruptions"] for rows in seeds]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{'; '.join(rates)}; corruptions: {kept}"


def main(
    tasks: Annotated[list[str] | None, typer.Option("--task", help=f"Any of {', '.join(TASKS)}.")] = None,
    seeds: int = 3,
    everybody: Annotated[bool, typer.Option(help="Show a row for every rival.")] = False,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
) -> None:
    """`fit(method="auto")` against MAP, laplace-torch, vbll, SNGP and the post-hoc scores, on a CPU."""
    for name, build in running.choose(TASKS, tasks).items():
        scores = [_scores(build, data, seed, results / "auto" / f"{name}-{seed}") for seed in range(seeds)]
        typer.echo(f"\n{name}, {seeds} seeds:\n\n{table(scores, everybody)}")


def _scores(build: Callable[[Path | None], Task], data: Path | None, seed: int, folder: Path) -> dict[str, Row]:
    return running.cached(folder / "scores.json", lambda: Contest(build(data), seed, folder).rows())


if __name__ == "__main__":
    typer.run(main)
