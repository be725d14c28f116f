"""Runs a named study: loads its settings, runs its repeats in parallel and summarises them."""

import os
import tomllib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

from cofit.common.config.layer import load_hidden_layer
from cofit.common.config.load import validate_config
from cofit.common.errors import InputError, format_suggestion
from cofit.common.readings import Floats
from cofit.study.conversion import convert_to_builtins
from cofit.study.graphs import Graphs, convert_to_cycle
from cofit.study.named import STUDIES
from cofit.study.named.base import Study
from cofit.study.outcome import Outcome
from cofit.study.settings import Settings

_BAND_QUANTILES = (0.1, 0.9)


def run(
    name: str,
    file: str | os.PathLike[str] | None = None,
    *,
    jobs: int = -1,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Outcome:
    """Run a named study, as `cofit study` does. `options` override the keys of the TOML `file`.

    Repeats run on `jobs` joblib workers, by default one per core. The result does not depend on `jobs`.

    >>> outcome = run("cooperation", steps=300, repeats=1, jobs=1)
    >>> outcome.last("diffusion") < outcome.last("alone") / 10
    True
    """
    if name not in STUDIES:
        raise InputError(f"there is no study {name!r}; {format_suggestion(name, STUDIES)}")
    if jobs == 0:
        raise InputError("jobs: give a number of workers, or -1 for all cores")
    study = STUDIES[name]
    settings = _load_settings(name, file, options)
    times, seeds, repeats = study.select_times(settings), settings.run_seeds, []
    workers = Parallel(jobs if len(seeds) > 1 else 1, return_as="generator")
    with threadpool_limits(None if "OPENBLAS_NUM_THREADS" in os.environ else 1):
        for repeat in workers(delayed(study.run_repeat)(settings, times, seed) for seed in seeds):
            repeats.append(repeat)
            if progress:
                progress(len(repeats) * settings.steps, len(seeds) * settings.steps)
    used_settings = settings.model_dump(include=set(study.defaults)) | {"repeats": len(seeds), "seeds": seeds}
    if settings.system:
        used_settings = {key: value for key, value in used_settings.items() if key not in ("truth", "noise", "fade")}
    outcome = Outcome(schema=1, study=name, question=study.question, settings=used_settings, t=times)
    outcome |= summarize_repeats(study, repeats)
    outcome["panels"] = [panel._asdict() for panel in study.build_panels(outcome)]
    with np.errstate(divide="ignore", invalid="ignore"):
        outcome["findings"] = study.format_findings(outcome)
    return outcome


def _load_settings(name: str, file: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> Settings:
    """Return the validated settings of study `name`: its defaults, overridden by `file` and then by `options`."""
    study, text = STUDIES[name], ""
    try:
        text = "" if file is None else Path(file).read_text(encoding="utf-8-sig")
        file_settings = load_hidden_layer(tomllib.loads(text), Path(file or "").parent)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; check the path") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{file}: not valid TOML in UTF-8: {error}") from None
    options = load_hidden_layer(convert_to_builtins(options), Path())
    if options.keys() & {"seed", "repeats"}:
        file_settings.pop("seeds", None)
    user_settings, allowed_keys = file_settings | options, [*study.defaults, "seed", "seeds"]
    for key in user_settings.keys() - set(allowed_keys):
        raise InputError(
            f"{'' if key in options else f'{file}: '}{name} takes no {key!r}; {format_suggestion(key, allowed_keys)}"
        )
    for key, exclusive_keys in (("seeds", {"seed", "repeats"}), ("system", {"truth", "noise", "fade"})):
        for overrides in (file_settings, options):
            if overrides.get(key) and (conflicts := exclusive_keys & overrides.keys()):
                raise InputError(f"{key} and {min(conflicts)} are mutually exclusive; give one of them")
    match convert_to_cycle(user_settings.get("topology")):
        case [list(first_matrix), *_] as matrices:
            user_settings = {"agents": len(first_matrix)} | user_settings | {"topology": matrices}
    settings = validate_config(Settings, study.defaults | user_settings, str(file or ""), text)
    if len(settings.order) > 1 and not isinstance(study.defaults["order"], list):
        raise InputError(f"order: {name} takes one order, not {len(settings.order)}")
    Graphs(settings.topology, settings.agents)  # validates the matrices before any worker starts
    return settings


def summarize_repeats(study: Study, repeats: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the series, bands, tuned settings and constants of `study`, aggregated over `repeats`."""
    summary: dict[str, Any] = {"series": {}, "bands": {}, "band": study.band, "tuned": {}, "constants": {}}
    for name, first_value in repeats[0].items():
        runs = [repeat[name] for repeat in repeats]
        if isinstance(first_value, float):
            summary["constants"][name] = _convert_to_json(np.median(runs))
            continue
        if isinstance(first_value, dict):
            # The setting is selected in-sample, on the reported runs, which favours the baseline.
            final_errors = {
                setting: np.mean([errors_by_setting[setting][-1] for errors_by_setting in runs])
                for setting in first_value
            }
            best_setting = min(final_errors, key=lambda setting: np.nan_to_num(final_errors[setting], nan=np.inf))
            runs = [errors_by_setting[best_setting] for errors_by_setting in runs]
            summary["tuned"] |= {name: best_setting} if best_setting else {}
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # infinite values become null
            mean = np.mean(runs, axis=0)
            low, high = (
                np.quantile(runs, _BAND_QUANTILES, axis=0) if mean.ndim == 1 else (mean.min(axis=1), mean.max(axis=1))
            )
        summary["series"][name] = _convert_to_json(mean if mean.ndim == 1 else mean.mean(axis=1))
        summary["bands"][name] = {"low": _convert_to_json(low), "high": _convert_to_json(high)}
    return summary


def _convert_to_json(values: Floats) -> Any:
    """Return `values` as Python numbers, with None for NaN and infinity, which JSON cannot represent."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()
