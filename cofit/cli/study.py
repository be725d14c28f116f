"""The `cofit study` command."""

import json
from typing import Any

import click

from cofit.cli.options import json_option
lazy from cofit.cli.progress import show_progress
lazy from cofit.study import STUDIES, run
lazy from cofit.study.figure import check_figure


@click.command()
@click.argument("name", required=False)
@click.argument("file", required=False, metavar="[FILE.toml]")
@json_option
@click.option("--figure", metavar="PATH", help="Save the figure as .png, .svg or .pdf. Needs cofit[plot].")
@click.option("--jobs", default=-1, help="Worker processes. Default: one for each core.")
@click.option("--agents", type=int, help="The number of agents, n.")
@click.option("--steps", type=int, help="The last t.")
@click.option("--repeats", type=int, help="Runs to average, with the seeds SEED, SEED + 1, ...")
@click.option("--seed", type=int, help="The first run's seed. Default: 0.")
@click.option("--order", multiple=True, help='Lags or units: 6, "log:1.5" or "power:0.3". Repeat it to compare rules.')
@click.option("--beta", type=float, help="The prior, P0 = beta I.")
@click.option(
    "--noise", type=float, multiple=True, help="The noise's standard deviation; once, or once for each agent."
)
@click.option("--topology", help="exponential, ring, complete, random or alone. Set matrices in FILE.toml.")
@click.option("--loss", type=float, help="The probability that a message is lost.")
@click.option("--fade", type=float, help="For weak-excitation: input amplitudes decay as k^-FADE.")
@click.option("--gain", type=float, help="For feedback: the controllers' largest gain.")
@click.option("--layer", metavar="PATH", help="For neural: a CSV or .npy file with each unit's weights and bias.")
@click.option("--activation", help="For neural: tanh, relu or sigmoid.")
@click.option("--forgetting", type=float, help="For coverage: the forgetting factor of the cases that use one.")
def command(name: str | None, file: str | None, as_json: bool, figure: str | None, jobs: int, **flags: Any) -> None:
    """Run one of the paper's results as a seeded, repeated experiment. Without a NAME, list the studies.

    FILE.toml may hold any of the flags from --agents on as keys, and your own truth, graph matrices and seeds.

    \b
    cofit study cooperation --figure cooperation.png
    cofit study convergence mine.toml --order log:2 --json
    """
    if name is None:
        questions = {name: study.question for name, study in STUDIES.items()}
        listing = "\n".join(f"{name:<17}{question}" for name, question in questions.items())
        click.echo(json.dumps(questions, indent=1) if as_json else listing)
        return
    if figure is not None:
        check_figure(figure)
    options = {key: value for key, value in flags.items() if value not in (None, ())}
    with show_progress() as progress:
        outcome = run(name, file, jobs=jobs, progress=progress, **options)
    try:
        click.echo(json.dumps(outcome, indent=1) if as_json else str(outcome))
    finally:  # save the figure even if stdout is a closed pipe, as with `| head`
        if figure is not None:
            outcome.figure(figure)
