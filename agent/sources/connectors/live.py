"""Adapts a feed to the Source interface: resamples its records, and acknowledges them after the agent's commit."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cofit.agent.sources.connectors.arrival_clock import ArrivalClock
from cofit.agent.sources.connectors.feed import MAX_UNACKNOWLEDGED, Delivery, Feed, Inbox
from cofit.agent.sources.connectors.spec import SourceSpec
from cofit.agent.sources.formats.decoder import check_keys
from cofit.agent.sources.formats.record_decoder import RecordDecoder
from cofit.agent.sources.resampling.grid import get_hold_durations
from cofit.agent.sources.resampling.window import StepWindow
from cofit.common.config.source import get_scheme
from cofit.common.errors import InputError
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats, Readings
from cofit.common.source import BATCH_STEPS, Batch
from cofit.common.storage.checkpoint import Checkpointable

MISSING_COLUMN_TIMEOUT = 60.0
"""Seconds, or two steps if that is longer, after which columns without any value are logged."""
_WARNING_INTERVAL = 300.0  # minimum seconds between warnings for one drop reason
_TIMING_HINTS = {"late": "raise `late`", "future stamp": "check the sender's clock"}

log = logging.getLogger(__name__)


def open_live_source(spec: SourceSpec, create_feed: Callable[[SourceSpec], Feed]) -> LiveSource:
    """Validate `spec`, call `create_feed` with the feed's part of `spec.position`, and return the feed as a source."""
    check_keys(spec.config, spec.columns, f"the source of {spec.agent_name}", [])
    # The stored scheme has no final "s", so that a position stays valid when TLS is switched on or off.
    scheme, position = get_scheme(spec.config.url).rstrip("s"), spec.position
    if position is not None and not (isinstance(position, dict) and position.get("scheme") == scheme):
        raise InputError(
            f"agent {spec.agent_name} read another kind of source before; "
            "restore source.url, or use an empty --state directory"
        )
    return LiveSource(create_feed(replace(spec, position=position["feed"] if position else None)), scheme, spec)


class LiveSource(Checkpointable):
    """Runs `feed` in a thread. Every record taken from it is in a batch's readings or in the batch's position."""

    checkpoint_layout = {
        "feed": "_feed_position",
        "scheme": "_scheme",
        "identity": "_identity",
        "keys": "_message_key_array",
        "stamps": "_timestamp_format",
        "window": "_window_state",
        "next_step": "_next_step",
        "waiting": "_pending_values",
    }

    def __init__(self, feed: Feed, scheme: str, spec: SourceSpec) -> None:
        config, position = spec.config, spec.position
        self.feed, self._scheme, self._config = feed, scheme, config
        self._column_count = len(spec.columns)
        self._decoder = RecordDecoder(config, spec.columns, feed.uses_model_names)
        self._inbox = Inbox()
        self._thread = threading.Thread(target=self._run_feed, name="cofit-source", daemon=True)
        self._has_ended = False
        self._pending_acknowledgements: list[Callable[[], object]] = []
        self._last_warning_times: dict[str, float] = {}
        self._feed_position: Any = None
        self._identity = feed.identity
        self._message_keys = deque[int](maxlen=MAX_UNACKNOWLEDGED)
        # Without a grid each row is a step, and rows are pending only while they exceed the batch size.
        self._next_step = 0
        self._pending_values: Floats = np.empty((0, self._column_count))
        has_grid = bool(config.time or config.step)
        self._hold_durations = get_hold_durations(config, spec.columns, feed.label, has_grid)
        self._clock = ArrivalClock()
        self._window = StepWindow(config, self._hold_durations, self._clock.get_time()) if has_grid else None
        if position:
            self._restore_position(position)
        self._is_start_reported = feed.initial_position in (None, self._feed_position)
        if feed.initial_position is not None:
            self._feed_position = feed.initial_position
        self._poll_interval = min(0.25, config.step or 1) if has_grid else MISSING_COLUMN_TIMEOUT
        self._missing_columns = dict(enumerate(spec.columns))
        self.missing_column_deadline = time.monotonic() + max(MISSING_COLUMN_TIMEOUT, 2 * (config.step or 0))
        """The monotonic time at which columns without any value are logged."""
        self._preview_seconds = spec.preview_seconds
        self.supports_preview = not feed.is_exclusive

    @property
    def metadata(self) -> SourceMetadata:
        grid = self._window.grid if self._window else None
        start, interval = (grid.start, grid.interval) if grid else (None, None)
        return SourceMetadata(live=True, identity=self._identity, start=start, interval=interval)

    def read(self) -> Batch:
        """Acknowledge the previous batch, then block until a delivery arrives, a step closes or the feed ends."""
        for acknowledge in self._pending_acknowledgements:
            acknowledge()
        self._pending_acknowledgements = []
        dropped: Counter[str] = Counter()
        if not self._is_start_reported:
            self._is_start_reported = True
            return self._create_batch(Readings.create_empty(self._column_count), dropped)
        if self._thread.ident is None and not self._inbox.closed.is_set():
            self._start_feed()
        while True:
            deliveries: list[Delivery] = []
            now = self._clock.get_time()
            if not self._has_pending_steps():
                deliveries, self._has_ended = self._inbox.take_deliveries(self._poll_interval)
            # All deliveries that arrived before `now` have been taken, so a step that `now` closes is complete.
            readings = self._resample_rows(self._decode_deliveries(deliveries, dropped), now, dropped)
            is_preview_over = self._has_ended and self._preview_seconds is not None
            if time.monotonic() >= self.missing_column_deadline or is_preview_over:
                self._warn_missing_columns()
            if deliveries or len(readings) or self._has_ended or self._inbox.closed.is_set():
                return self._create_batch(readings, dropped)

    def close(self) -> None:
        self._inbox.close()
        if self._thread.ident is not None:
            self._thread.join(1.0)
        else:
            self.feed.close()

    @property
    def _message_key_array(self) -> NDArray[np.int64]:
        return np.array(self._message_keys, np.int64)

    @_message_key_array.setter
    def _message_key_array(self, keys: NDArray[np.int64]) -> None:
        self._message_keys = deque(np.asarray(keys, np.int64).tolist(), MAX_UNACKNOWLEDGED)

    @property
    def _timestamp_format(self) -> Any:
        return deepcopy(self._decoder.decoder.timestamp_parser.detected_format)

    @_timestamp_format.setter
    def _timestamp_format(self, detected_format: Any) -> None:
        self._decoder.decoder.timestamp_parser.detected_format.update(deepcopy(detected_format))

    @property
    def _window_state(self) -> Any:
        return self._window.get_state() if self._window else None

    @_window_state.setter
    def _window_state(self, state: Any) -> None:
        if self._window:
            self._window = StepWindow(self._config, self._hold_durations, self._clock.get_time(), state)

    def _restore_position(self, position: dict[str, Any]) -> None:
        """Restore the state in `position`, or raise InputError if it was written with another time grid."""
        self.set_state(position)
        config, grid = self._config, self._window.grid if self._window else None
        if bool(self._window) != bool(position["window"]) or (grid and config.step not in (None, grid.interval)):
            stored_step = f" (a step of {grid.interval:g} s)" if grid else ""
            raise InputError(
                f"{self.feed.label}: the journal was written with another `time` or `step`{stored_step}; "
                "restore these settings, or use an empty --state directory"
            )
        if self._window and not config.time:
            self._clock.advance_to(self._window.earliest_arrival)

    def _start_feed(self) -> None:
        """Start the feed's thread and any preview timer. A preview of an exclusive feed ends immediately."""
        if self._preview_seconds is not None and self.feed.is_exclusive:
            self._inbox.mark_finished()
            return
        self._thread.start()
        if self._preview_seconds is not None:
            timer = threading.Timer(self._preview_seconds, self._inbox.mark_finished)
            timer.daemon = True
            timer.start()

    def _run_feed(self) -> None:
        try:
            self.feed.run(self._inbox)
        except BaseException as error:
            self._inbox.mark_finished(None if self._inbox.closed.is_set() else error)
        else:
            if not self._inbox.closed.is_set():
                self._inbox.mark_finished()

    def _decode_deliveries(self, deliveries: list[Delivery], dropped: Counter[str]) -> Floats:
        """Return the rows (timestamp, values) of `deliveries` without duplicates, and queue their acknowledgements."""
        records, arrival_times = [], []
        for delivery in deliveries:
            if delivery.acknowledge and self._preview_seconds is None:
                self._pending_acknowledgements.append(delivery.acknowledge)
            if delivery.position is not None:
                self._feed_position = delivery.position
            if delivery.may_be_duplicate and delivery.key in self._message_keys:
                dropped["sent again"] += len(delivery.records)
                continue
            if delivery.key is not None:
                self._message_keys.append(delivery.key)
            if delivery.dropped:
                dropped.update(delivery.dropped)
            records += delivery.records
            arrival_times += [delivery.arrival_time] * len(delivery.records)
        if not records:
            return np.empty((0, 1 + self._column_count))
        timestamps = np.array(arrival_times) + self._clock.offset
        rows = self._decoder.decode_records(records, timestamps, dropped, self._warn_rate_limited)
        self._missing_columns = {
            index: name for index, name in self._missing_columns.items() if np.isnan(rows[:, 1 + index]).all()
        }
        return rows

    def _warn_missing_columns(self) -> None:
        """Log once the columns that have had no value, since a wrong topic or column name causes no other error."""
        missing_columns = self._missing_columns
        self._missing_columns, self.missing_column_deadline = {}, np.inf
        if not missing_columns:
            return
        hint = self.feed.get_diagnostic_hint()
        if not hint and len(missing_columns) < self._column_count:
            hint = "check the source's names against `columns`"
        if hint:
            names = ", ".join(map(repr, missing_columns.values()))
            log.warning("%s: no value of %s so far; %s", self.feed.label, names, hint)

    def _resample_rows(self, rows: Floats, now: float, dropped: Counter[str]) -> Readings:
        """Add `rows` to the open steps, and return the steps that are closed at time `now`."""
        if self._window:
            if len(rows) or self._has_ended:
                self._window.add_rows(rows, now, dropped, self._has_ended)
            if self.feed.resends_readings:
                dropped["sent again"] += dropped.pop("late", 0)
            for reason, hint in _TIMING_HINTS.items():
                if count := dropped[reason]:
                    self._warn_rate_limited(reason, f"{count} readings are too far from the others in time; {hint}")
            return self._window.close_steps(now, self._has_ended)
        values, self._pending_values = np.split(np.vstack([self._pending_values, rows[:, 1:]]), [BATCH_STEPS])
        self._next_step += len(values)
        return Readings(np.arange(self._next_step - len(values), self._next_step), values)

    def _has_pending_steps(self) -> bool:
        return self._window.has_more if self._window else bool(len(self._pending_values))

    def _create_batch(self, readings: Readings, dropped: Counter[str]) -> Batch:
        has_ended = self._has_ended and not self._has_pending_steps() and not self._pending_acknowledgements
        return Batch(readings, self.get_state(), dict(+dropped), has_ended)

    def _warn_rate_limited(self, reason: str, message: str) -> None:
        if time.monotonic() - self._last_warning_times.get(reason, -_WARNING_INTERVAL) >= _WARNING_INTERVAL:
            self._last_warning_times[reason] = time.monotonic()
            log.warning("%s: dropped (%s): %s", self.feed.label, reason, message)
