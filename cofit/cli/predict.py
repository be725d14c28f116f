"""`cofit predict`."""

import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from cofit.cli.logs import add_log_options
from cofit.cli.options import add_key_options, get_given_keys, json_option
from cofit.common.errors import InputError
lazy from cofit.results.saved import load
lazy from cofit.results.saved.forecasts import FIELDS

log = logging.getLogger(__name__)


@click.command()
@click.argument("model", metavar="MODEL.json")
@click.argument("files", nargs=-1, required=True, metavar="FILE... | network.toml")
@click.option("--horizon", metavar="STEPS|DURATION", help="The forecast horizon. Default: that of the model.")
@click.option("--simulate", is_flag=True, help="Simulate the outputs from the inputs only (free run).")
@click.option("--level", type=float, default=0.95, help="The coverage of the intervals. Default: 0.95.")
@click.option("--as", "as_site", metavar="NAME", help="The model's site that the files come from. Default: by name.")
@click.option("--site", metavar="COLUMN", help="Split the files by this column. Default: as in the fit.")
@json_option
@add_key_options("source")
@add_log_options(has_timestamps=False)
def command(
    model: str,
    files: tuple[str, ...],
    horizon: str | None,
    simulate: bool,
    level: float,
    as_site: str | None,
    site: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Forecast each step of the files, and the steps after their end, with a model that --save wrote.

    Prints CSV. The files are parsed with the source settings of the fit, unless flags override them;
    - is standard input.

    \b
    cofit predict model.json north.csv > forecasts.csv
    """
    if simulate and horizon:
        raise InputError("a free run has no horizon; give --simulate or --horizon, and not both")
    saved_model = load(model)
    options: dict[str, Any] = {"level": level, "site": site, "as_site": as_site} | get_given_keys(flags)
    with tempfile.TemporaryDirectory(prefix="cofit-") as temporary_directory:
        paths = [_spool_stdin(Path(temporary_directory)) if file == "-" else file for file in files]
        forecasts = (
            saved_model.simulate(paths, **options)
            if simulate
            else saved_model.predict(paths, horizon=horizon, **options)
        )
    scores = forecasts.scores
    if as_json:
        rows = [dict(zip(FIELDS, row, strict=True)) for row in forecasts.rows()]
        click.echo(json.dumps({"schema": 1, "level": level, "scores": scores, "forecasts": rows}))
    else:
        forecasts.write_csv(stdout := click.open_file("-", "w", encoding="utf-8"))
        stdout.flush()
    for agent, outputs in scores.items():
        for output, score in outputs.items():
            if score["coverage"] is not None:
                summary = f"RMSE {score['rmse']:.4g} over {score['rows']:,} readings"
                log.info(
                    "%s, %s: %s, %.1f%% of them in their interval", agent, output, summary, 100 * score["coverage"]
                )


def _spool_stdin(directory: Path) -> Path:
    """Copy stdin to a file in `directory` and return its path, because a table is read in several passes."""
    with (directory / "stdin").open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return directory / "stdin"
