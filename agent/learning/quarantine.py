"""Decides from a ledger's snapshots which sites to exclude from the shared fit, and states why."""

from collections.abc import Collection, Sequence

import numpy as np

from cofit.agent.learning.harm import (
    Indices,
    SiteBlocks,
    compute_median,
    compute_misfit_scores,
    find_harmful_sites,
    sample_references,
)
from cofit.common.models import Model
from cofit.common.protocol.messages import Snapshot
from cofit.common.readings import Floats

MIN_SITE_COUNT = 3
"""Fewer sites have no majority."""

_MAX_SEARCH_TERMS = 32
_MAX_CONFIRMATION_TERMS = 128
_MIN_ROWS_PER_TERM = 8
_HYSTERESIS = 1.25


def decide_quarantine(
    model: Model, snapshots: Sequence[Snapshot], current_names: Collection[str] | None = None
) -> dict[str, str]:
    """Return the reason for each site that must be quarantined, by name. `snapshots` must be sorted by key.

    Without `current_names` the result depends on `snapshots` only. With it, the thresholds shift in favour of that
    set, so that a site near a threshold does not trigger a rebase at every snapshot.
    """
    sites = _SiteSnapshots(model, snapshots)
    if len(sites.names) < MIN_SITE_COUNT:
        return {}
    factors = np.ones(len(sites.names))
    if current_names is not None:
        factors = np.array([1 / _HYSTERESIS if name in current_names else _HYSTERESIS for name in sites.names])
    search_terms = min(2 * len(model.config.columns), _MAX_SEARCH_TERMS, sites.max_term_count)
    with np.errstate(all="ignore"):  # unscreened values up to 1e150 can overflow
        blocks = sites.create_blocks(search_terms, np.arange(len(sites.names)))
        retained, harmful, harms = find_harmful_sites(blocks, factors)
        if not len(harmful):
            return {}
        references = sample_references(blocks, retained)
        if sites.max_term_count > search_terms:
            # A truncated model can misfit a healthy site that excites omitted terms, so confirm with more terms.
            wide_blocks = sites.create_blocks(sites.max_term_count, np.concatenate([references, harmful]))
            indices = np.split(np.arange(len(wide_blocks.weights)), [len(references)])
            if wide_blocks.is_reference[indices[0]].any():
                harms = np.where(compute_misfit_scores(wide_blocks, *indices) > factors[harmful, None], harms, 0.0)
        return {
            sites.names[site]: _describe_harm(model, sites, blocks, references, site, site_harms)
            for site, site_harms in zip(harmful, harms, strict=True)
            if site_harms.any()
        }


class _SiteSnapshots:
    """The non-empty snapshots grouped by site, which may have several streams, and aged to the latest step."""

    def __init__(self, model: Model, snapshots: Sequence[Snapshot]) -> None:
        self._model = model
        step = max((snapshot.moments.step for snapshot in snapshots), default=0)
        streams: dict[str, list[tuple[float, Snapshot]]] = {}
        for snapshot in snapshots:
            decay = model.config.forgetting ** (step - snapshot.moments.step)
            if decay**2 * snapshot.moments.squares > 1e-200:
                streams.setdefault(snapshot.name, []).append((decay, snapshot))
        self.names, self._streams = list(streams), list(streams.values())
        self._weights = np.array([sum(decay * s.moments.weight for decay, s in site) for site in self._streams])
        self._squares = np.array([sum(decay**2 * s.moments.squares for decay, s in site) for site in self._streams])

    @property
    def max_term_count(self) -> int:
        """The number of leading terms that every snapshot has and that a typical site's rows can determine."""
        width = min(snapshot.moments.width for site in self._streams for _, snapshot in site)
        supported_count = max(1, int(compute_median(self._weights)) // _MIN_ROWS_PER_TERM)
        return min(width - self._model.output_count, supported_count, _MAX_CONFIRMATION_TERMS)

    def compute_column_statistics(self, width: int, sites: Indices) -> tuple[Floats, Floats]:
        """Return the means and standard deviations of the first `width` columns in each site's largest stream."""
        largest = [max(self._streams[site], key=lambda item: item[0] * item[1].moments.weight)[1] for site in sites]
        variances = [snapshot.moments.scatter.diagonal()[:width] / snapshot.moments.weight for snapshot in largest]
        return np.array([snapshot.moments.mean[:width] for snapshot in largest]), np.sqrt(np.abs(variances))

    def create_blocks(self, term_count: int, sites: Indices) -> SiteBlocks:
        """Return the first `term_count` terms of `sites`. A shared intercept becomes one more, constant term."""
        output_count, has_constant = self._model.output_count, self._model.config.intercept == "shared"
        width = output_count + term_count
        scatters = np.zeros((len(sites), width + has_constant, width + has_constant))
        centre = compute_median(self.compute_column_statistics(width, sites)[0]) if has_constant else None
        for scatter, site in zip(scatters, sites, strict=True):
            for decay, snapshot in self._streams[site]:
                scatter[:width, :width] += decay * snapshot.moments.scatter[:width, :width]
                if centre is not None:
                    shift = np.append(snapshot.moments.mean[:width] - centre, 1.0)
                    scatter += decay * snapshot.moments.weight * np.outer(shift, shift)
        return SiteBlocks(scatters, self._weights[sites], self._squares[sites], output_count)


def _describe_harm(
    model: Model, sites: _SiteSnapshots, blocks: SiteBlocks, references: Indices, site: int, harms: Floats
) -> str:
    """Return the reason for quarantining `site`: its largest harm, and the likely cause if its moments show one."""
    config, output, compared = model.config, int(harms.argmax()), np.append(references, site)
    term_count = blocks.term_count - (config.intercept == "shared")
    # The output and one lag of each input represent the site's columns.
    names, input_columns = {output: config.outputs[output]}, set()
    for index, term in enumerate(model.list_terms(model.get_order_within(term_count))[:term_count], model.output_count):
        if term.column >= model.output_count and term.column not in input_columns and config.kind != "features":
            input_columns.add(term.column)
            names[index] = config.columns[term.column]
    reason = (
        f"it raises the other sites' residual variance of {names[output]} by {_format_figure(100 * harms[output])}%"
    )

    all_means, all_deviations = sites.compute_column_statistics(model.output_count + term_count, compared)
    means, typical_means = all_means[-1], compute_median(all_means[:-1])
    deviations, typical_deviations = all_deviations[-1], compute_median(all_deviations[:-1])
    if not deviations[output]:
        return f"{reason}; its {names[output]} is constant"
    ratios = np.where(typical_deviations * deviations > 0, deviations / typical_deviations, 1.0)
    has_distant_mean = np.abs(means - typical_means) > 4 * np.maximum(deviations, typical_deviations)
    column = max(names, key=lambda index: (bool(has_distant_mean[index]), abs(np.log(ratios[index]))))
    noise = np.sqrt(blocks.compute_own_variances(compared)[:, output])
    noise_ratio = noise[-1] / compute_median(noise[:-1])
    # Other units scale the residuals at most as much as the output, whereas noise and outliers scale them more.
    has_other_scale = column != output and abs(np.log(ratios[column])) > np.log(1.5)
    if noise_ratio < 1.4 * ratios[output] and (has_distant_mean[column] or has_other_scale):
        own, typical = (
            f"{_format_figure(mean[column])} +/- {_format_figure(deviation[column])}"
            for mean, deviation in ((means, deviations), (typical_means, typical_deviations))
        )
        return f"{reason}; its {names[column]} is {own} against their {typical}: check its units"
    if noise_ratio > 1.4:
        suspect = names[column if ratios[column] > 3 * ratios[output] else output]
        ratio = _format_figure(noise_ratio)
        return f"{reason}; its residuals are {ratio} times theirs: check {suspect} for noise or outliers"
    return reason


def _format_figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
