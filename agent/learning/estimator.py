"""Solves the shared estimate from the diffused moments, and feeds the site's rows into them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cofit.agent.learning.diffusion import Diffusion
from cofit.agent.learning.site import RowPredictions, SiteLearner
from cofit.common.clock import compute_auto_stride
from cofit.common.estimation.anti_windup import AntiWindupRegularizer
from cofit.common.estimation.moments import MomentAccumulator, Moments
from cofit.common.models.solver import Estimate, solve_moments
from cofit.common.protocol.messages import Plan
from cofit.common.storage.checkpoint import Checkpointable


class Estimator(Checkpointable):
    """Caches the estimate of the current moments. With forgetting, it also maintains the anti-windup regularizer."""

    checkpoint_layout = "_regularizer_state"

    def __init__(self, site: SiteLearner, diffusion: Diffusion, accumulator: MomentAccumulator) -> None:
        self._site, self._diffusion, self._forgetting = site, diffusion, accumulator.forgetting
        self._model = site.model
        self._regularizer = AntiWindupRegularizer() if self._forgetting < 1 else None
        self._regularizer_step = 0
        self._has_relinearized = False
        self._estimate: Estimate | None = None

    @property
    def _regularizer_state(self) -> Any:
        regularizer = self._regularizer
        return None if regularizer is None else [regularizer.mean, regularizer.steps, self._regularizer_step]

    @_regularizer_state.setter
    def _regularizer_state(self, state: Any) -> None:
        if self._regularizer is not None:
            self._regularizer.mean, self._regularizer.steps, self._regularizer_step = state

    def solve_estimate(self, plan: Plan) -> Estimate:
        """Return the estimate for the members of `plan`. It is cached until the moments or the member count change."""
        total, agent_count = self._diffusion.total, len(plan.members)
        if self._estimate is None or self._estimate.moments is not total or self._estimate.agent_count != agent_count:
            self._update_regularizer(total)
            usable = total.get_leading_block(self._site.moments.width)
            excess = self._diffusion.compute_excess(agent_count)
            self._estimate = solve_moments(
                self._model, usable, agent_count, total.step, self._regularizer, excess=excess
            )
        return self._estimate

    def reset_regularizer(self) -> None:
        """Discard the regularizer's running mean, which may include the rows of an evicted agent."""
        if self._regularizer is not None:
            self._regularizer, self._regularizer_step, self._estimate = AntiWindupRegularizer(), 0, None

    def learn_rows(self, stop_step: int, stride: int, plan: Plan, is_shared: bool) -> Iterator[RowPredictions]:
        """Learn the rows before source step `stop_step`, and add them to the diffused moments if `is_shared`.

        A backlog is learned in slices, each predicted from an updated estimate. Yield the predictions of each slice.
        """
        site, relinearizer = self._site, self._site.relinearizer
        # Rows that depend on the estimate need a recent estimate, regardless of `stride`.
        min_rows = stride if relinearizer is None else min(stride, max(8, site.rows_used // 50))
        while rows := site.take_rows(stop_step, max(min_rows, compute_auto_stride(site.rows_used, self._forgetting))):
            estimate = self.solve_estimate(plan) if self._has_enough_rows(stride, plan) else None
            increment, predictions = site.learn_rows(rows, estimate)
            if is_shared:
                self._diffusion.add_increment(increment)
            if relinearizer is not None and relinearizer.is_due:
                self._has_relinearized |= site.relinearize_rows(self.solve_estimate(plan), settled=False)
            if len(predictions.rows):
                yield predictions

    def relinearize_if_needed(self, plan: Plan, is_settled: bool) -> bool:
        """Return whether rows were relinearized since the last call. If not and `is_settled`, try one more pass."""
        has_relinearized, self._has_relinearized = self._has_relinearized, False
        if is_settled and not has_relinearized and self._site.relinearizer is not None:
            return self._site.relinearize_rows(self.solve_estimate(plan), settled=True)
        return has_relinearized

    def _has_enough_rows(self, stride: int, plan: Plan) -> bool:
        """Return whether there is a prior, or two rows per term. With fewer, the baseline predicts better."""
        model, total = self._model, self._diffusion.total
        if model.config.beta is not None:
            return True
        # The other members' rows of the last `propagation_rounds` rounds have not arrived yet.
        row_count = total.count + (len(plan.members) - 1) * max(0.0, total.count - plan.propagation_rounds * stride)
        order = 1 if model.growth.rule == "auto" else model.get_order_at(total.step)
        return row_count >= 2 * model.count_terms(order) + 2

    def _update_regularizer(self, total: Moments) -> None:
        model, regularizer = self._model, self._regularizer
        if regularizer is None:
            return
        if len(regularizer.series) != total.width:
            terms = model.list_terms(model.get_order_within(total.width - model.output_count))
            regularizer.resize_columns(np.array([*range(model.output_count), *(term.column for term in terms)]))
        if total.step > self._regularizer_step and total.count:
            # A gap is capped at the memory length 1 / (1 - forgetting), so that the mean reflects observed data.
            step_count = min(total.step - self._regularizer_step, int(1 / (1 - self._forgetting)))
            regularizer.update(total.scatter, step_count)
            self._regularizer_step = total.step
