"""Conversion of local times to UTC. The row order resolves ambiguous times."""

from datetime import datetime, timedelta, tzinfo
from typing import Any

import numpy as np

from cofit.common.readings import Floats

_EPOCH = datetime(1970, 1, 1)
_DAY_SECONDS = 86400.0


class LocalClock:
    """One site's local time. All state between calls is in `state`, whose keys are stored in source positions."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def convert_to_utc(self, local: Floats, zone: tzinfo) -> Floats:
        """Return the `local` times in `zone` as UTC. In the repeated hour at the end of daylight saving time, a step
        backwards marks the second occurrence.
        """
        days, day_indices = np.unique(np.clip(local // _DAY_SECONDS, -700_000, 2_900_000), return_inverse=True)
        start_offsets, end_offsets = (
            np.array([_get_utc_offset(zone, (day + fold) * _DAY_SECONDS, fold) for day in days]) for fold in (0, 1)
        )
        offsets = start_offsets[day_indices]
        interval = self._update_interval(local)
        for row in np.flatnonzero((start_offsets != end_offsets)[day_indices]):
            local_time = float(local[row])
            earlier_offset, later_offset = _get_utc_offset(zone, local_time, 0), _get_utc_offset(zone, local_time, 1)
            offsets[row] = earlier_offset
            if earlier_offset > later_offset:
                previous_time, is_second_pass = self._state.get("repeated", (np.inf, False))
                if abs(local_time - previous_time) > earlier_offset - later_offset:
                    is_second_pass = False
                elif (local_time - previous_time) * interval < 0 or (
                    local_time == previous_time and abs(interval) >= earlier_offset - later_offset
                ):
                    is_second_pass = True
                self._state["repeated"] = (local_time, is_second_pass)
                offsets[row] = later_offset if is_second_pass == (interval > 0) else earlier_offset
        return np.asarray(local - offsets)

    def unwrap_days(self, times: Floats) -> Floats:
        """Return `times` of day plus the elapsed days. A step backwards of over an hour counts as passing midnight."""
        days = self._state.get("days", 0)
        deltas = np.diff(times, prepend=self._state.get("last", times[0]))
        direction = np.sign(self._update_interval(times))
        elapsed_days = days + direction * np.cumsum(deltas * direction < -3600)
        self._state["days"] = float(elapsed_days[-1])
        return np.asarray(times + elapsed_days * _DAY_SECONDS)

    def _update_interval(self, times: Floats) -> float:
        """Update and return the median interval between consecutive `times`. It is negative for descending rows."""
        deltas = np.diff(times, prepend=self._state.get("last", times[0]))
        deltas = deltas[deltas != 0]
        if len(deltas) > 2 or (len(deltas) and deltas.min() > 0):
            self._state["pace"] = float(np.median(deltas)) or 1.0
        self._state["last"] = float(times[-1])
        return float(self._state.get("pace", 1.0))


def _get_utc_offset(zone: tzinfo, local: float, fold: int) -> float:
    offset = zone.utcoffset((_EPOCH + timedelta(seconds=local)).replace(fold=fold))
    return offset.total_seconds() if offset else 0.0
