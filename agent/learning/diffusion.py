"""An agent's approximation of the moments of all rows in the network, and the rebase that makes it exact.

The approximation is `base + recent`. `recent` holds the rows learned in the current generation, and is what agents
mix. `base` holds all earlier rows. An agent enters a new generation when it needs a rebase, or when it receives a
message of that generation. It then takes a snapshot of its own moments and moves `recent` into `base`. The snapshots
form a consistent cut (Chandy and Lamport), so once all have arrived their mean replaces `base` exactly.
"""

from collections.abc import Collection, Sequence

from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.protocol.messages import Snapshot, Update


class Diffusion:
    """The `base` and `recent` moments of one agent, and their generation."""

    def __init__(self, accumulator: MomentAccumulator, width: int, output_count: int) -> None:
        self.generation = 0
        self.is_rebase_pending = False
        """True while `base` is not the mean of this generation's snapshots."""
        self.recent = accumulator.create_empty(width)
        self.site_moments: list[Moments] = []
        """The per-site moments from which `base` was last computed."""
        self._excess = 0.0
        self._last_mixed = self._base = self.recent
        self._total: Moments | None = None
        self._accumulator, self._output_count = accumulator, output_count

    @property
    def total(self) -> Moments:
        """G = base + recent. The object is cached until either changes."""
        if self._total is None:
            if not self._base.count and self.recent.step >= self._base.step:
                self._total = self.recent
            else:
                self._total = self._accumulator.sum_weighted([(1.0, self.recent), (1.0, self._base)])
        return self._total

    def add_increment(self, increment: Moments) -> None:
        self.recent, self._total = self._accumulator.sum_weighted([(1.0, self.recent), (1.0, increment)]), None

    def mix(self, self_weight: float, updates: Sequence[tuple[float, Update]], step: int) -> None:
        """Replace `recent` by its weighted sum with `updates`, aged to `step` (the paper's Step 2).

        An update of an earlier generation has no rows of the current one, so it contributes nothing.
        """
        terms = [(weight, update.moments) for weight, update in updates if update.generation == self.generation]
        terms.append((self_weight, self.recent))
        if any(moments.count or moments.step > self.recent.step for _, moments in terms) or step > self.recent.step:
            self.recent, self._total = self._accumulator.sum_weighted(terms[::-1], step), None

    def compute_excess(self, agent_count: int) -> float:
        """Return how far the sum of squared row weights exceeds that of uniform weights 1 / `agent_count`."""
        return self._combine_excess(1.0, 1 - 1 / agent_count)  # rows that are not mixed yet have weight 1

    def update_excess(self, row_excess: float, unevenness: float) -> None:
        """Update the excess after a mix. A new row adds `row_excess` now, and `unevenness` summed over all rounds."""
        decay = 1 - row_excess / unevenness if unevenness > row_excess else 0.0
        self._excess = self._combine_excess(decay, row_excess)
        self._last_mixed = self.recent

    def _combine_excess(self, decay: float, row_excess: float) -> float:
        ageing = self._accumulator.forgetting ** (2 * (self.recent.step - self._last_mixed.step))
        new_squares = max(self.recent.squares - ageing * self._last_mixed.squares, 0.0)
        return decay * ageing * self._excess + row_excess * new_squares

    def enter_generation(self, generation: int, width: int) -> None:
        """Move `recent` into `base`, and start `generation` with empty moments of `width` columns."""
        self._base = self.total
        self.generation, self.is_rebase_pending = generation, True
        self.recent, self._total = self._accumulator.create_empty(width, self._base.step), None
        self._last_mixed = self.recent

    def get_cut_width(self, snapshots: Sequence[Snapshot], members: Collection[str]) -> int | None:
        """Return the minimum width among `members` if `snapshots` are this generation's complete cut, else None."""
        widths = {}
        for snapshot in snapshots:
            if snapshot.generation >= self.generation:
                if not snapshot.cut or snapshot.generation > self.generation:
                    return None  # the snapshot overlaps `recent`
                widths[snapshot.name] = snapshot.moments.width
        return min(widths[name] for name in members) if all(name in widths for name in members) else None

    def replace_base(self, snapshots: list[Snapshot], width: int, agent_count: int) -> None:
        """Replace `base` by the sum of `snapshots`, resized to `width` columns, divided by `agent_count`."""
        self.site_moments = self._resize_moments(snapshots, width)
        terms = [(1 / agent_count, moments) for moments in [self._accumulator.create_empty(width), *self.site_moments]]
        self._base, self._total = self._accumulator.sum_weighted(terms), None
        if not self.recent.count:
            self._excess = 0.0

    def _resize_moments(self, snapshots: list[Snapshot], width: int) -> list[Moments]:
        """Return the non-empty moments, truncated or extended to `width`. Only a departed agent's need extending."""
        blocks = [snapshot.moments.get_leading_block(width) for snapshot in snapshots if snapshot.moments.count]
        if all(block.width == width for block in blocks):
            return blocks
        reference = self._accumulator.sum_weighted(
            [(1.0, self._accumulator.create_empty(width)), *((1.0, block) for block in blocks if block.width == width)]
        )
        return [
            block if block.width == width else block.extend_columns(reference, self._output_count) for block in blocks
        ]
