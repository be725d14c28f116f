"""The effects that the state machine returns to its driver, which must persist all writes before it sends."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cofit.common.estimation.rows import Rows
from cofit.common.forecasting.site_model import SiteModel
from cofit.common.models import Model
from cofit.common.models.solver import Estimate
from cofit.common.protocol.messages import PeerMessage, Snapshot, Status
from cofit.common.protocol.report import Report
from cofit.common.protocol.source_metadata import SourceMetadata
from cofit.common.readings import Floats, Readings

type SetAsideValue = tuple[int, int, float]
"""The step, column index and value of an outlier that the guard removed."""


@dataclass(frozen=True, slots=True)
class WriteJournal:
    """Write one transaction to the journal."""

    readings: Readings | None = None
    records: dict[str, Any] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)
    prune_before: int | None = None
    """Readings before this step can be deleted."""


@dataclass(frozen=True, slots=True)
class SendToPeers:
    """Send `message` to the neighbours named in `targets`."""

    targets: list[str]
    message: PeerMessage


@dataclass(frozen=True, slots=True)
class SendStatus:
    """Send `status` to the broker."""

    status: Status


@dataclass(frozen=True, slots=True)
class ReadSource:
    """Read one batch from the source, and respond with BatchReceived."""


@dataclass(frozen=True, slots=True)
class RebuildMoments:
    """Pass the readings before `stop_step` to `Agent.rebuild_moments`, off the event loop; respond with the result."""

    order: int
    stop_step: int


@dataclass(frozen=True, slots=True)
class OutputSubscription:
    """Enables the output effects below, and selects their optional fields, which take time to compute."""

    forecasts: bool = False
    estimates: bool = False
    site_totals: bool = False


@dataclass(frozen=True, slots=True)
class LearningStarted:
    """The first output effect: the agent has a plan and has built `model`."""

    model: Model


class LearnedRows(NamedTuple):
    """Rows that were predicted from one estimate and then learned. Their steps are source steps."""

    rows: Rows
    predictions: Floats
    estimate: Estimate | None = None
    """None if the predictions are the baseline, which repeats the last reading."""
    intercept: Floats | None = None
    """The site's intercept for `estimate`, if estimates are subscribed."""


class BatchLearned(NamedTuple):
    """The readings that were fully processed during one event. A restart repeats those after the last checkpoint."""

    readings: Readings
    """Includes readings that produced no row. Empty if the effect only reports `set_aside`."""
    learned_rows: tuple[LearnedRows, ...]
    site_models: tuple[SiteModel, ...]
    """The models in force during `readings`, in step order, if forecasts are subscribed."""
    set_aside: tuple[SetAsideValue, ...]
    """Reported on ingestion because the journal omits them. Their readings may follow in a later batch."""


class SiteTotals(NamedTuple):
    """The part of one site's snapshot from which its mean readings between two snapshots follow."""

    name: str
    series: str
    """Totals can be subtracted only within a series. A new stream or a rebuild of the moments starts another."""
    step: int
    """The step after the last row, as a step of the receiving agent's source."""
    row_count: float
    weight: float
    mean: Floats
    """By column of the readings; 0 for a column that the model doesn't use."""
    output_std: Floats


class SiteTotalsUpdated(NamedTuple):
    """The ledger has a new snapshot of this site or a peer. Emitted if site totals are subscribed."""

    sites: tuple[SiteTotals, ...]
    """This site, then the peers that it is compared with."""


class ProgressUpdated(NamedTuple):
    """Follows every event, timers included, so that outputs can act while no readings arrive."""

    metadata: SourceMetadata
    newest_step: int
    """The last step received from the source in this incarnation, or -1."""
    has_source_ended: bool
    has_learning_ended: bool
    is_paced: bool
    network_interval: float | None
    member_count: int
    capacity_order: int


@dataclass(frozen=True, slots=True)
class EstimateFinalized:
    """The estimate in `report`, identified by `digest`, is final. Emitted if estimates are subscribed."""

    digest: str
    report: Report


type OutputEffect = LearningStarted | BatchLearned | SiteTotalsUpdated | ProgressUpdated | EstimateFinalized
type Effect = WriteJournal | SendToPeers | SendStatus | ReadSource | RebuildMoments | OutputEffect


@dataclass(frozen=True, slots=True)
class StoredState:
    """The contents of the journal at start-up."""

    journal_id: str
    records: dict[str, Any]
    snapshots: list[Snapshot]
    backlog: list[Readings]
    """The readings from the checkpoint's resume step on."""
