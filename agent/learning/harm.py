"""Finds the sites that harm the pooled fit, from each site's moments alone.

A site's harm is the median, over the retained sites, of the relative rise in their residual variance when its rows join
their fit. The search starts from the majority of sites that harm the others least, so that sites with the same fault
can't mask each other, and then admits every site that is not harmful.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cofit.common.readings import Floats

type Indices = NDArray[np.intp]

MIN_ROW_WEIGHT = 30.0
"""A site with a lower total row weight is assessed, but is not a reference for the others."""
MIN_MISFIT = 2.0
"""The residual variance of a harmful site under the others' fit is at least this multiple of the expected one."""
HETEROGENEITY_FACTOR = 4.0
"""The harm must exceed this multiple of what the retained sites already lose by sharing one fit."""

_MAX_REFERENCE_SITES = 15  # medians use a sample of this size, so the cost is linear in the number of sites
_CHANCE_ROWS = 400  # doubles the misfit threshold at this row count: a few extremes dominate short real series
_MIN_SQUARED_SHIFT = 5.0  # in squared standard errors; a smaller shift of the coefficients is never harmful
_RIDGE = 1e-11  # relative to the diagonal; it makes a matrix with unexcited terms invertible
_MIN_RESIDUAL_FRACTION = 1e-9  # smaller residuals are rounding errors


@dataclass(frozen=True)
class SiteBlocks:
    """A leading block of every site's moments. The first axis of each array is the site."""

    scatters: Floats
    weights: Floats
    squares: Floats
    output_count: int

    @property
    def term_count(self) -> int:
        return int(self.scatters.shape[1]) - self.output_count

    @cached_property
    def row_counts(self) -> Floats:
        """The effective number of rows, which is lower than the actual number under forgetting."""
        row_counts: Floats = self.weights**2 / self.squares
        return row_counts

    @cached_property
    def is_reference(self) -> NDArray[np.bool_]:
        """Whether a site has enough rows and a varying output, so that its residual variance is meaningful."""
        output_scatters = self.scatters.diagonal(axis1=1, axis2=2)[:, : self.output_count]
        has_enough_rows = self.weights >= max(MIN_ROW_WEIGHT, 3 * self.term_count)
        is_reference: NDArray[np.bool_] = has_enough_rows & (output_scatters > 0).any(axis=1)
        return is_reference

    def solve_coefficients(self, scatters: Floats) -> Floats:
        """Return the least-squares coefficients (terms by outputs) for each matrix in `scatters`."""
        terms = slice(self.output_count, None)
        return _solve_scaled(scatters[..., terms, terms], scatters[..., terms, : self.output_count])

    def compute_variances(self, sites: Indices, coefficients: Floats) -> Floats:
        """Return each output's mean squared residual at `sites`, which are broadcast against `coefficients`."""
        scatters, count = self.scatters[sites], self.output_count
        totals = scatters.diagonal(axis1=-2, axis2=-1)[..., :count]
        gradient = scatters[..., count:, count:] @ coefficients - 2 * scatters[..., count:, :count]
        residuals = np.maximum(totals + (coefficients * gradient).sum(axis=-2), 0.0)
        variances: Floats = (residuals + _MIN_RESIDUAL_FRACTION * totals) / self.weights[sites][..., None] + 1e-300
        return variances

    def compute_own_variances(self, sites: Indices) -> Floats:
        """Return each output's mean squared residual at `sites` under their own fits."""
        return self.compute_variances(sites, self.solve_coefficients(self.scatters[sites]))


class HarmAssessment(NamedTuple):
    """The result of `find_harmful_sites`."""

    retained: Indices
    harmful: Indices
    harms: Floats
    """By harmful site and output; 0 for an output that the site does not harm."""


def find_harmful_sites(blocks: SiteBlocks, threshold_factors: Floats) -> HarmAssessment:
    """Return the harmful sites, always a minority. Each site's thresholds are multiplied by its `threshold_factors`."""
    sites, references = np.arange(len(blocks.weights)), np.flatnonzero(blocks.is_reference)
    majority_size = max(2, int((blocks.weights >= MIN_ROW_WEIGHT).sum()) // 2 + 1)
    is_retained = np.zeros(len(sites), bool)
    if len(references) >= majority_size:
        is_retained[_rank_by_pairwise_harm(blocks, references)[:majority_size]] = True
    while is_retained.any() and not is_retained.all():
        retained, candidates = sites[is_retained], sites[~is_retained]
        factors = threshold_factors[candidates, None]
        is_harmful = compute_misfit_scores(blocks, retained, candidates) > factors
        if is_harmful.any(axis=1).all():
            harms, thresholds = _compute_harms(blocks, retained, candidates)
            is_harmful &= harms > factors * thresholds
            if is_harmful.any(axis=1).all():
                if len(candidates) >= len(retained):
                    break
                return HarmAssessment(retained, candidates, np.where(is_harmful, harms, 0.0))
        is_retained[candidates[~is_harmful.any(axis=1)]] = True
    return HarmAssessment(sites, sites[:0], np.zeros((0, blocks.output_count)))


def compute_misfit_scores(blocks: SiteBlocks, retained: Indices, candidates: Indices) -> Floats:
    """Return the misfit of `candidates` by output, divided by its threshold.

    The misfit is a candidate's residual variance under the fit of `retained`, relative to the lower of the variance
    under its own fit and an upper outlier fence for the variances of `retained`.
    """
    references, scatters = sample_references(blocks, retained), blocks.scatters[candidates]
    pooled = blocks.scatters[retained].sum(axis=0)
    # A negligible weight lets a candidate determine the terms that only it excites, and no others.
    ratios = np.where(pooled.diagonal() > 0, pooled.diagonal() / scatters.diagonal(axis1=1, axis2=2), 1.0)
    negligible_weights = 1e-6 * np.minimum(ratios.min(axis=1), 1.0)
    coefficients = blocks.solve_coefficients(pooled + negligible_weights[:, None, None] * scatters)
    variances = np.sort(blocks.compute_variances(references, blocks.solve_coefficients(pooled)), axis=0)
    # The fence is high if the sites differ in size. It uses the lower half, as harmless faulty sites may be retained.
    median_variance = compute_median(variances)
    upper_fence = median_variance * (median_variance / variances[len(references) // 4]) ** 3
    own_variances = np.where(
        blocks.weights[candidates, None] < MIN_ROW_WEIGHT, np.inf, blocks.compute_own_variances(candidates)
    )
    # Noise alone is no reason to exclude the only source of information about a term.
    has_exclusive_term = ((pooled.diagonal() == 0) & (scatters.diagonal(axis1=1, axis2=2) > 0)).any(axis=1)
    expected_variances = np.where(has_exclusive_term[:, None], own_variances, np.minimum(own_variances, upper_fence))
    misfits = blocks.compute_variances(candidates, coefficients) / expected_variances
    row_counts = np.minimum(blocks.row_counts[candidates], compute_median(blocks.row_counts[references]))
    chance = (_CHANCE_ROWS + 2 * blocks.term_count) / row_counts
    scores: Floats = misfits / (MIN_MISFIT * (1 + chance[:, None]))
    return scores


def sample_references(blocks: SiteBlocks, sites: Indices) -> Indices:
    """Return up to _MAX_REFERENCE_SITES evenly spaced reference sites among `sites`."""
    references = sites[blocks.is_reference[sites]]
    sample_size = min(len(references), _MAX_REFERENCE_SITES)
    return references[np.arange(sample_size) * len(references) // sample_size]


def compute_median(values: Floats) -> Floats:
    """Return the median along the first axis. For small arrays this is several times faster than `np.median`."""
    ordered = np.sort(values, axis=0)
    median: Floats = ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2
    return median


def _rank_by_pairwise_harm(blocks: SiteBlocks, sites: Indices) -> Indices:
    """Return `sites` in ascending order of their median harm to a single other site."""
    references = sample_references(blocks, sites)
    own_variances, scatters = blocks.compute_own_variances(references), blocks.scatters[sites]
    rises = np.empty((len(references), len(sites)))
    chunk_size = max(1, (1 << 20) // scatters.size)  # limits each temporary array to about 8 MB
    for start in range(0, len(references), chunk_size):
        chunk = slice(start, start + chunk_size)
        coefficients = blocks.solve_coefficients(blocks.scatters[references[chunk], None] + scatters)
        variances = blocks.compute_variances(references[chunk, None], coefficients)
        rises[chunk] = (variances / own_variances[chunk, None]).max(axis=2)
    # A site's rise against itself is the lowest, so this index is the lower median over the other sites.
    return sites[np.argsort(np.sort(rises, axis=0)[len(references) // 2], kind="stable")]


def _compute_harms(blocks: SiteBlocks, retained: Indices, candidates: Indices) -> tuple[Floats, Floats]:
    """Return the harm of `candidates` to `retained` and its threshold, by candidate and output."""
    references, scatters = sample_references(blocks, retained), blocks.scatters[candidates]
    pooled, terms = blocks.scatters[retained].sum(axis=0), slice(blocks.output_count, None)
    coefficients = blocks.solve_coefficients(pooled)
    variances = blocks.compute_variances(references, coefficients)
    # The rise at a site also has a term linear in the shift. It sums to 0 over the sites, and only adds noise.
    shifts = blocks.solve_coefficients(pooled + scatters) - coefficients
    rises = (shifts * (blocks.scatters[references][:, None, terms, terms] @ shifts)).sum(axis=2)
    harms = compute_median(rises / (blocks.weights[references, None] * variances)[:, None])

    # Without a fault, harm times the row count is a sum of chi-squared variables, weighted by the eigenvalues of the
    # candidate's share of the information. This is its mean plus about 7 standard deviations.
    shares = _solve_scaled((pooled + scatters)[:, terms, terms], scatters[:, terms, terms])
    share_norms = np.sqrt(np.abs((shares * shares.mT).sum(axis=(1, 2))))
    pooled_row_count = blocks.weights[retained].sum() ** 2 / blocks.squares[retained].sum()
    chance = np.maximum(shares.trace(axis1=1, axis2=2) + 10 * share_norms, _MIN_SQUARED_SHIFT) / pooled_row_count
    chance /= len(candidates)  # the candidates' harms add up

    overfit = (blocks.term_count + 3 * np.sqrt(2 * blocks.term_count)) / blocks.row_counts[references, None]
    heterogeneity = compute_median(variances / blocks.compute_own_variances(references) - 1 - overfit)
    return harms, chance[:, None] + HETEROGENEITY_FACTOR * np.maximum(heterogeneity, 0.0)


def _solve_scaled(information: Floats, right_hand_side: Floats) -> Floats:
    """Solve a stack of normal equations, independently of the terms' units. An unexcited term gets 0."""
    scale = np.sqrt(np.maximum(information.diagonal(axis1=-2, axis2=-1), 1e-290))[..., None]
    correlation = information / scale / scale.mT + _RIDGE * np.eye(scale.shape[-2])
    solution: Floats = np.linalg.solve(correlation, right_hand_side / scale) / scale
    return solution
