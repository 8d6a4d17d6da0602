"""Run the tasks, print a row for each rival, and fail if the default loses to any."""

import hashlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer
from threadpoolctl import threadpool_limits

import pyro_rfvi

from .. import running
from .contenders import Scores, Trial, default, rivals
from .sources import Folders
from .tasks import TASKS
from .verdict import TOLERANCES, Harm


def code_digest() -> str:
    """Scores are kept under this, so that a change to the library or to this benchmark runs the tasks again."""
    files = [file for root in (pyro_rfvi.__file__, __file__) for file in sorted(Path(root).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def score(contender: Callable[[Trial], Scores], trial: Trial, file: Path) -> Scores:
    began = time.process_time()
    return running.cached(file, lambda: contender(trial) | {"seconds": time.process_time() - began})


def cell(metric: str, ours: list[Scores], theirs: list[Scores], harm: Harm) -> str:
    means = [statistics.mean(scores[metric] for scores in runs) for runs in (ours, theirs)]
    shown = " / ".join(f"{mean:,.3f}" if means[1] < 100 else f"{mean:,.0f}" for mean in means)
    return f"{shown} ({-harm.mean:+.1f} ± {harm.error:.1f})" + " **worse**" * harm.is_too_much


def main(
    tasks: Annotated[list[str] | None, typer.Option("--task", help=f"Any of {', '.join(TASKS)}.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    development: Annotated[bool, typer.Option(help="Score on rows other than the test rows, to try ideas.")] = False,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
) -> None:
    """`fit`'s default / a rival, and the default's gain ± its standard error: in points of accuracy, or in percent."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    folders = Folders(data, results / "no_harm" / "features")
    kept = results / "no_harm" / code_digest() / ("development" if development else "test")
    failed, seconds = [], 0.0
    typer.echo("| Task | Rival | Accuracy | NLL, or RMSE |\n|---|---|---|---|")
    for name, task in running.choose(TASKS, tasks).items():
        trials = [Trial.of(task, folders, seed, development) for seed in range(seeds)]
        runs = {
            each.__name__: [score(each, trial, kept / f"{name}-{each.__name__}-{trial.seed}.json") for trial in trials]
            for each in (default, *rivals(trials[0]))
        }
        seconds += sum(scores["seconds"] for each in runs.values() for scores in each)
        ours = runs.pop("default")
        for rival, theirs in runs.items():
            harms = {metric: Harm.of(metric, ours, theirs) for metric in TOLERANCES if metric in ours[0]}
            cells = [cell(metric, ours, theirs, harm) for metric, harm in harms.items()]
            typer.echo(f"| {' | '.join([name, rival, *['', *cells][-2:]])} |")
            failed += [f"{name} ({metric}, {rival})" for metric, harm in harms.items() if harm.is_too_much]
    verdict = f"The default is worse on {', '.join(failed)}." if failed else "The default holds on every task."
    typer.echo(f"\n{verdict} Training took {seconds / 60:.0f} CPU-minutes.")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
