"""Finds faults from the summaries of a site's columns, by comparing them with the majority of the other sites.

None of these tests uses the shared fit, which a faulty site may have corrupted.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median, median_high

from cofit.common.protocol.report import Report

# Each maps the other sites' unit to this site's: value * factor + offset. An arbitrary factor may be a site's size.
_UNIT_CONVERSIONS = {
    "in Fahrenheit where theirs is in Celsius": (1.8, 32.0),
    "in Celsius where theirs is in Fahrenheit": (1 / 1.8, -32 / 1.8),
    "in kelvin where theirs is in Celsius": (1.0, 273.15),
    "in Celsius where theirs is in kelvin": (1.0, -273.15),
    "1,000 times theirs": (1e3, 0.0),
    "1/1,000 of theirs": (1e-3, 0.0),
    "1,000,000 times theirs": (1e6, 0.0),
    "1/1,000,000 of theirs": (1e-6, 0.0),
}
# Distances are in units of the spread among the other sites, which has these lower bounds.
_MIN_RELATIVE_SPREAD, _MIN_SPREAD_OF_MEAN = 0.1, 0.03
_MAX_LOG_SPREAD = math.log(2)  # sites whose scales differ by more have no common scale
_MAX_TEMPERATURE_LOG_SPREAD = 0.2  # a factor of 1.8 is evidence only among sites of similar scale
_MAX_MATCH_DISTANCE, _MIN_MISMATCH_DISTANCE = 3.0, 4.0
_MIN_DISTANCE_RATIO = 3.0  # by which an explanation must reduce the distance
_MAX_SWAPPED_COLUMNS = 32  # the number of mismatched columns whose pairs are tested


@dataclass(frozen=True)
class ColumnProfile:
    """The median mean and standard deviation of one column at the other sites, and the spread of each among them."""

    mean: float
    std: float
    mean_spread: float
    log_std_spread: float

    def compute_distance(self, mean: float, std: float) -> float:
        """Return how many spreads `mean` or `std`, whichever is further, lies from this profile."""
        log_ratio = math.log(max(std, 1e-300)) - math.log(self.std)
        return max(abs(mean - self.mean) / self.mean_spread, abs(log_ratio) / self.log_std_spread)


def compute_spread(values: Sequence[float]) -> float:
    """Return the distance from the median within which a majority of `values` lies."""
    centre = median(values)
    return median_high(abs(value - centre) for value in values)


def build_profiles(site: Report, peers: Sequence[Report]) -> dict[str, ColumnProfile]:
    """Return the profile of each column of `site` that most of `peers`, and at least two, have on a common scale."""
    profiles = {}
    for column in site.column_mean:
        reports = [peer for peer in peers if column in peer.column_mean and peer.column_std.get(column, 0) > 0]
        if len(reports) < max(2, len(peers) // 2 + 1) or site.column_std.get(column, 0) <= 0:
            continue
        means, log_stds = [r.column_mean[column] for r in reports], [math.log(r.column_std[column]) for r in reports]
        mean, std = median(means), math.exp(median(log_stds))
        if (log_spread := compute_spread(log_stds)) <= _MAX_LOG_SPREAD:
            mean_spread = max(compute_spread(means), _MIN_RELATIVE_SPREAD * std, _MIN_SPREAD_OF_MEAN * abs(mean))
            profiles[column] = ColumnProfile(mean, std, mean_spread, max(log_spread, _MIN_RELATIVE_SPREAD))
    return profiles


def find_unit_conversions(site: Report, profiles: dict[str, ColumnProfile]) -> dict[str, str]:
    """Return, by column, the description of a known conversion that makes the column match its profile."""
    conversions = {}
    for column, profile in profiles.items():
        mean, std = site.column_mean[column], site.column_std[column]
        for description, (factor, offset) in _UNIT_CONVERSIONS.items():
            if offset and profile.log_std_spread > _MAX_TEMPERATURE_LOG_SPREAD:
                continue
            # A temperature scale must explain the column better than a site of another size would.
            sizes = [1.0, profile.std / std, abs(profile.mean / (mean or std))] if offset else [1.0]
            distances = [profile.compute_distance(size * mean, size * std) for size in sizes]
            if _is_explained(distances, [profile.compute_distance((mean - offset) / factor, std / factor)]):
                conversions[column] = description
    return conversions


def find_swapped_columns(site: Report, profiles: dict[str, ColumnProfile]) -> tuple[str, str] | None:
    """Return two columns of `site` that each match the other's profile and not their own."""

    def compute_distance(column: str, profile_column: str) -> float:
        return profiles[profile_column].compute_distance(site.column_mean[column], site.column_std[column])

    mismatched = [column for column in profiles if compute_distance(column, column) > _MIN_MISMATCH_DISTANCE]
    for first, second in combinations(mismatched[:_MAX_SWAPPED_COLUMNS], 2):
        distances = compute_distance(first, first), compute_distance(second, second)
        if _is_explained(distances, [compute_distance(first, second), compute_distance(second, first)]):
            return first, second
    return None


def _is_explained(distances: Iterable[float], corrected_distances: Iterable[float]) -> bool:
    """Return whether all `distances` are mismatches, and all `corrected_distances` are far smaller and match."""
    before, after = min(distances), max(corrected_distances)
    return after <= _MAX_MATCH_DISTANCE and before > max(_MIN_MISMATCH_DISTANCE, _MIN_DISTANCE_RATIO * after)
