"""An agent's outputs: the monitor creates records, the outbox commits them, and workers deliver them."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from cofit.agent.core.effects import (
    BatchLearned,
    Effect,
    EstimateFinalized,
    LearningStarted,
    OutputSubscription,
    ProgressUpdated,
    SiteTotalsUpdated,
    WriteJournal,
)
from cofit.agent.outputs.delivery.destinations import open_destinations
from cofit.agent.outputs.delivery.outbox import Outbox
from cofit.agent.outputs.delivery.worker import DeliveryWorker
from cofit.agent.outputs.monitor import Monitor
from cofit.agent.outputs.records.streams import FIELDS, SERVED_STREAMS, RecordValues, convert_record_to_dict
from cofit.common.config.output import OutputConfig
from cofit.common.limits import MAX_OUTPUTS
from cofit.common.models import Model
from cofit.common.protocol.monitoring import Monitoring
from cofit.common.protocol.report import Report
from cofit.common.storage.atomic_write import replace_file
from cofit.common.storage.checkpoint import checkpoint_components, restore_components
lazy from cofit.agent.outputs.delivery.http import OutputEndpoint

_MAX_BUFFERED_ELEMENTS = 1 << 17
_LIVE_FLUSH_INTERVAL = 0.25  # seconds, for a live source whose records have a consumer
_PACED_FLUSH_INTERVAL = 2.0  # seconds, for any other paced run
_CLOSE_TIMEOUT = 1.5  # seconds that `close` waits for the delivery of an ended source's last records

log = logging.getLogger(__name__)


class OutputPipeline:
    """Consumes the effects of agent `name`, which must be created with `subscription`.

    With a state `directory`, records are stored and delivered in the background; otherwise they are delivered
    synchronously. A stored checkpoint is restored only if it belongs to `journal_id`.
    """

    def __init__(self, config: OutputConfig, name: str, directory: Path | None, journal_id: str | None = None) -> None:
        self._config, self._name, self._is_durable = config, name, directory is not None
        self._directory, self._journal_id = directory, journal_id
        self._monitor: Monitor | None = None
        self._has_ended = False
        self._next_flush_time = 0.0
        self._workers: list[DeliveryWorker] = []
        self._streams: set[str] = set()
        self._active_alarms: list[RecordValues] = []
        with ExitStack() as resources:
            self._outbox = Outbox(name, directory)
            resources.callback(self._outbox.close)
            for stream, destinations in open_destinations(config, name).items():
                cursors = self._outbox.open_cursors(stream, [destination.label for destination in destinations])
                for destination in destinations:
                    worker = DeliveryWorker(self._outbox, stream, destination, cursors[destination.label])
                    self._workers.append(worker)
                    resources.callback(worker.close)
                    self._streams.add(stream)
            if directory is not None and config.address:
                resources.callback(OutputEndpoint(config.address, name, self._outbox, self._read_latest_records).close)
                self._streams.update(SERVED_STREAMS)
            self._resources = resources.pop_all()
        self.subscription = OutputSubscription(
            "forecasts" in self._streams, "estimates" in self._streams, "drift" in config.watch
        )
        if directory is not None:
            for worker in self._workers:
                worker.start()

    def handle_effects(self, effects: Sequence[Effect]) -> None:
        """Process the `effects` of one event. Call this before their writes reach the journal.

        A row's records are then on disk before any checkpoint that would prevent the row from being learned again.
        """
        now, must_commit, final = time.monotonic(), False, None
        for effect in effects:
            if type(effect) is WriteJournal:
                must_commit |= "checkpoint" in effect.records
            elif type(effect) is LearningStarted:
                self._start_monitor(effect.model, now)
            elif type(effect) is ProgressUpdated and self._monitor:
                self._monitor.progress = effect
            elif type(effect) is BatchLearned and self._monitor:
                self._monitor.handle_batch(effect, now)
                must_commit |= bool(effect.set_aside)
            elif type(effect) is SiteTotalsUpdated and self._monitor:
                self._monitor.handle_site_totals(effect, now)
            elif type(effect) is EstimateFinalized:
                final = effect
        if (monitor := self._monitor) is None:
            return
        progress, must_commit = monitor.progress, must_commit and self._is_durable
        is_urgent = progress.metadata.live and bool(self._streams)
        is_buffer_full = monitor.buffered_element_count > (0 if is_urgent else _MAX_BUFFERED_ELEMENTS)
        is_flush_due = progress.is_paced and now >= self._next_flush_time
        if must_commit or is_flush_due or is_buffer_full or progress.has_learning_ended:
            self._next_flush_time = now + (_LIVE_FLUSH_INTERVAL if is_urgent else _PACED_FLUSH_INTERVAL)
            monitor.flush_buffer(now)
            if final:
                monitor.handle_final_estimate(final)
            self._commit_records(monitor, must_commit)
        self._has_ended = progress.has_learning_ended

    def is_delivered(self) -> bool:
        """Return whether the source has ended and every working destination has received all its records."""
        return self._has_ended and not any(worker.is_busy for worker in self._workers)

    def create_summary(self) -> Monitoring:
        """Return the monitor's summary, with the number of overdue records."""
        summary = self._monitor.create_summary() if self._monitor else Monitoring()
        return summary.model_copy(update={"undelivered": sum(worker.overdue_count for worker in self._workers)})

    def attach_summary(self, report: Report) -> Report:
        """Return a copy of `report` whose `monitoring` is the current summary."""
        return report.model_copy(update={"monitoring": self.create_summary()})

    def get_plot_history(self) -> dict[str, Any]:
        """Return the latest predictions and the coefficient history as a JSON object."""
        return self._monitor.plot_history.create_document(self._monitor.progress.metadata) if self._monitor else {}

    def close(self) -> None:
        """Store the plot history, wait up to _CLOSE_TIMEOUT for the last deliveries, and release all resources."""
        if self._directory and self._config.report and self._monitor:
            with suppress(OSError):  # the report omits the plots if the file is missing
                replace_file(self._directory / "sketch.json", json.dumps(self.get_plot_history()))
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        while self._is_durable and self._has_ended and not self.is_delivered() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._resources.close()

    def _start_monitor(self, model: Model, now: float) -> None:
        self._monitor = Monitor(model, self._config, self._streams, now)
        # Step numbers restart with a new journal, so the checkpoint of another journal does not apply.
        if (state := self._outbox.read_checkpoint()).get("journal") == self._journal_id:
            restore_components(self._monitor.components, state)
            self._active_alarms = self._monitor.alarms.registry.get_active_records()

    def _commit_records(self, monitor: Monitor, must_commit: bool) -> None:
        """Commit the new records with the checkpoint of `monitor`, start their delivery, and log live alarms."""
        new_records = monitor.take_records()
        alarms = new_records.get("alarms", [])
        requested = {stream: records for stream, records in new_records.items() if stream in self._streams}
        if requested or (self._is_durable and (must_commit or alarms)):
            state = (
                checkpoint_components(monitor.components) | {"journal": self._journal_id} if self._is_durable else {}
            )
            self._outbox.commit_records(state, requested)
            self._active_alarms = monitor.alarms.registry.get_active_records()
            for worker in self._workers:
                (worker.notify_pending if self._is_durable else worker.deliver_pending)()
        for *_, transition, _, _, message in alarms if monitor.progress.metadata.live else []:
            log.log(logging.WARNING if transition == "raised" else logging.INFO, "%s: %s", self._name, message)

    def _read_latest_records(self) -> dict[str, Any]:
        """Return each output's newest forecast and estimate, and the active alarms. Runs in the endpoint's thread."""
        outbox, latest = self._outbox, dict[str, Any](agent=self._name)
        for stream in ("forecasts", "estimates"):
            stored_records = outbox.read_records_after(stream, outbox.last_serials[stream] - MAX_OUTPUTS, MAX_OUTPUTS)
            records = (convert_record_to_dict(stream, values) for values in stored_records)
            latest[stream] = {record["output"]: record for record in records}
        alarms = [dict(zip(FIELDS["alarms"][2:], values, strict=True)) for values in self._active_alarms]
        return latest | {"alarms": alarms}
