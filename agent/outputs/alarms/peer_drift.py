"""Compares a site with its peers over the same steps.

Sites that move together reveal an offset that the site's own inputs can't. They also reveal that a shift of the
site's errors is common to all sites, as a season is, and therefore no drift.
"""

from dataclasses import dataclass

import numpy as np

from cofit.agent.outputs.alarms.base import AlarmChange, Detector
from cofit.agent.outputs.alarms.peer_blocks import PeerBlocks
from cofit.common.readings import Floats

_MIN_REFERENCE_BLOCKS, _MIN_REFERENCE_STEPS = 12, 512
_REFERENCE_FRACTION = 1 / 3  # of the history; a longer reference would absorb a slow drift
_RECENT_BLOCKS = 2  # of the minimum length
_MIN_EXPLAINED_VARIANCE = 0.95  # for a peer's output to be a reference for this site's
_SLOPE_UNCERTAINTY = 0.04  # relative; it widens the tolerance as the peers leave their reference level
_THRESHOLD_FACTOR = 0.6  # the deviation is that of one block, so it overstates a lasting offset's standard error
_MIN_MAJORITY_FRACTION = 0.5  # of the threshold, by which the site must differ from most peers
_MIN_DISAGREEMENT_RATIO = 1.5  # the site's disagreement with its peers over theirs with each other
_MIN_RELATIVE_OFFSET = 0.2  # in standard deviations of the output; block means average out most of its variation
_MIN_COMMON_VARIANCE = 0.5  # the fraction of the errors' variance above which the peers must confirm a shift


@dataclass
class PeerDriftDetector(Detector):
    """Tests whether one output has moved away from the same output of most peers."""

    reference_end_step: int = 0
    """While the alarm is active, the reference is fixed to the blocks up to this step."""

    def detect_changes(self, blocks: PeerBlocks, output_index: int, threshold: float, step: int) -> list[AlarmChange]:
        """Compare the latest `blocks` with the oldest, and return any alarm change, which is dated `step`."""
        bounds = blocks.closed_bounds
        if not self.is_active:
            self.reference_end_step = int(bounds[0] + _REFERENCE_FRACTION * (bounds[-1] - bounds[0]))
        reference_count = int(bounds[1:].searchsorted(self.reference_end_step, "right"))
        if reference_count < _MIN_REFERENCE_BLOCKS or bounds[reference_count] - bounds[0] < _MIN_REFERENCE_STEPS:
            return self.set_active(False, step)  # an alarm that outlasts its reference accepts the new level
        if (series := _centre_series(blocks, blocks.means[:, :, output_index], reference_count)) is None:
            return []
        offsets, scores = _compare_sites(*series)
        peers = np.flatnonzero(~np.isnan(scores[0]))
        if len(peers) < 2:  # without a majority, the drifting site can't be identified
            return []
        threshold, score = threshold * _THRESHOLD_FACTOR, float(np.median(scores[0, peers]))
        if self.is_active:
            return self.set_active(abs(score) > threshold / 3, step)
        majority_score = np.quantile(np.sign(score) * scores[0, peers], 0.5, method="lower")
        peer_scores = np.abs(scores[np.ix_(peers, peers)])
        peer_score = 0.0 if np.isnan(peer_scores).all() else np.nanmedian(peer_scores)
        is_isolated = majority_score > max(_MIN_MAJORITY_FRACTION * threshold, _MIN_DISAGREEMENT_RATIO * peer_score)
        offset = float(np.median(offsets[0, peers]))
        is_large = abs(score) > threshold and abs(offset) > _MIN_RELATIVE_OFFSET * blocks.output_std[output_index]
        return self.set_active(bool(is_large and is_isolated), step, offset)


def is_shift_common(blocks: PeerBlocks, column_weights: Floats, reference_end_step: int, shift: float) -> bool:
    """Return whether the peers account for `shift`, the change in this site's mean error since `reference_end_step`.

    `column_weights` convert a site's column means to its mean error. Snapshots lag behind the site's own rows, so
    where the errors have moved with the peers' before, a shift counts as common until the snapshots show otherwise.
    """
    reference_count = int(blocks.closed_bounds[1:].searchsorted(reference_end_step, "right"))
    if not _MIN_REFERENCE_BLOCKS <= reference_count < len(blocks.means):
        return False
    if (series := _centre_series(blocks, blocks.means @ column_weights, reference_count)) is None:
        return False
    reference, recent = series
    own, common, common_shift = reference[:, 0], np.median(reference[:, 1:], axis=1), np.median(recent[1:])
    if (covariance := own @ common) > np.sqrt(_MIN_COMMON_VARIANCE * (own @ own)) * np.sqrt(common @ common):
        return bool((recent[0] - common_shift * covariance / (common @ common)) / shift < 0.5)
    return False


def _centre_series(blocks: PeerBlocks, values: Floats, reference_count: int) -> tuple[Floats, Floats] | None:
    """Return the reference blocks of `values`, and their recent mean, both relative to the reference mean.

    The reference is weighted so that its cross products are covariances. Peers with many missing blocks are omitted.
    The result is None if too few blocks remain, or this site or every peer lacks a recent mean.
    """
    bounds = blocks.closed_bounds
    lengths = np.diff(bounds)
    first_recent = int(bounds.searchsorted(bounds[-1] - _RECENT_BLOCKS * blocks.min_block_length, "right")) - 1
    first_recent = max(first_recent, reference_count)
    recent = lengths[first_recent:] @ values[first_recent:] / lengths[first_recent:].sum()
    is_present = ~np.isnan(values[:reference_count])
    is_usable = ~np.isnan(recent) & (is_present.sum(axis=0) >= 0.9 * is_present[:, 0].sum())
    is_complete = is_present[:, is_usable].all(axis=1)
    if not is_usable[0] or is_usable.sum() < 2 or is_complete.sum() < _MIN_REFERENCE_BLOCKS:
        return None
    reference, weights = values[:reference_count][is_complete][:, is_usable], lengths[:reference_count][is_complete]
    mean = np.average(reference, axis=0, weights=weights)
    return (reference - mean) * np.sqrt(weights / weights.sum())[:, None], recent[is_usable] - mean


def _compare_sites(reference: Floats, recent: Floats) -> tuple[Floats, Floats]:
    """Regress each site i on each site j over `reference`, and return the `recent` residuals at [i, j].

    The second result has them in standard deviations, and NaN for pairs that don't move together.
    """
    with np.errstate(all="ignore"):  # a constant column has no slope
        covariance = reference.T @ reference
        variance = covariance.diagonal()
        slopes = covariance / variance
        unexplained, expected = variance[:, None] - slopes * covariance, slopes * recent
        offsets = recent[:, None] - expected
        rounding_variance = 1e-12 * variance[:, None]
        scores = offsets / np.sqrt(np.maximum(unexplained, rounding_variance) + (_SLOPE_UNCERTAINTY * expected) ** 2)
    is_related = (slopes > 0) & (unexplained < (1 - _MIN_EXPLAINED_VARIANCE) * variance[:, None])
    np.fill_diagonal(is_related, False)
    return offsets, np.where(is_related, scores, np.nan)
