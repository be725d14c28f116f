"""Gauss-Newton minimization with a line search, in several passes over the same rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from cofit.common.estimation.cholesky import factorize_information
from cofit.common.estimation.moments import MomentAccumulator
from cofit.common.prediction_error.linearization import LinearizedRows
from cofit.common.prediction_error.schedule import PassController
from cofit.common.readings import Floats

_NONSMOOTH_LOSS_TOLERANCE = 0.05
_STEP_FRACTIONS = (1.0, 0.5, 0.25, 0.1, 0.02)
_MIN_ROWS_PER_TWO_TERMS = 3


class Prior(NamedTuple):
    """A Gaussian prior on the coefficients. `precision` is scaled so that the penalty is in units of squared errors."""

    centre: Floats
    precision: Floats

    def compute_penalty(self, point: Floats) -> Floats:
        penalty: Floats = ((point - self.centre) * (self.precision @ (point - self.centre))).sum(axis=0)
        return penalty

    def combine_with(self, other: Prior) -> Prior:
        """Return the product of this prior and `other`."""
        factor = factorize_information(precision := self.precision + other.precision)
        shift = factor.solve_backward(factor.solve_forward(self.precision @ (self.centre - other.centre)))
        return Prior(other.centre + shift, precision)


class GaussNewtonSearch:
    """Minimizes the loss over a fixed set of rows, which `linearize` computes at given coefficients."""

    def __init__(
        self,
        linearize: Callable[[Floats], LinearizedRows],
        project: Callable[[Floats, Floats], Floats],
        accumulator: MomentAccumulator,
        is_robust: bool,
        is_descent: bool,
        prior: Prior | None = None,
    ) -> None:
        """`project(point, feasible_point)` returns a point in the model set.

        `is_descent` is true only for a true gradient: the other directions converge to points that do not minimize the
        loss.
        """
        self._linearize, self._project, self._accumulator = linearize, project, accumulator
        self._is_robust, self._is_descent, self._prior = is_robust, is_descent, prior

    def compute_loss(self, point: Floats, linearized: LinearizedRows) -> float:
        """Return the log of the weighted mean squared error at `point`. The robust loss clips the largest 20% of
        errors.
        """
        is_weighted = linearized.weights > 0
        errors = linearized.errors[is_weighted]
        weights = linearized.weights[is_weighted] * self._accumulator.forgetting ** (
            linearized.steps[-1] - linearized.steps[is_weighted]
        )
        if not weights.sum():
            return np.inf
        if not self._is_robust and self._accumulator.intercept != "none":
            errors = errors - weights @ errors / weights.sum()
        squares = errors**2
        if self._is_robust:
            rank = len(squares) * 4 // 5
            squares = np.minimum(squares, np.partition(squares, rank, axis=0)[rank])
        total = weights @ squares + (0 if self._prior is None else self._prior.compute_penalty(point))
        loss = float(np.log(total / weights.sum() + 1e-300).sum())
        return loss if np.isfinite(loss) else np.inf

    def get_loss_tolerance(self, linearized: LinearizedRows, standard_errors: float = 0.1) -> float:
        """Return the loss increase allowed for a step. It is larger where eta only approximates the loss gradient."""
        has_missing_rows = (linearized.usable[:-1] > linearized.usable[1:]).any() or linearized.steps[
            -1
        ] - linearized.steps[0] >= len(linearized.steps)
        is_nonsmooth = self._is_robust or has_missing_rows
        return (
            max(compute_loss_increase(linearized, max(standard_errors, 1.0)), _NONSMOOTH_LOSS_TOLERANCE)
            if is_nonsmooth
            else compute_loss_increase(linearized, standard_errors)
        )

    def run_line_search(self, start: Floats, target: Floats, max_loss: float) -> tuple[Floats, LinearizedRows, float]:
        """Backtrack from `target` toward `start` until the loss is at most `max_loss`; return (point, rows, loss).

        If no step fraction qualifies, the smallest one is used.
        """
        for fraction in _STEP_FRACTIONS:
            point = self._project(start + fraction * (target - start), start)
            linearized = self._linearize(point)
            loss = self.compute_loss(point, linearized)
            if loss <= max_loss or (not self._is_descent and np.isfinite(loss)):
                break
        return point, linearized, loss

    def find_best_minimum(
        self, starts: Iterable[Floats], max_passes: int, tolerance: float
    ) -> tuple[Floats, LinearizedRows, float]:
        """Return the result of `find_minimum` with the lowest loss over `starts`. Ties go to the earlier start."""
        minima = [self.find_minimum(start, max_passes, tolerance) for start in starts]
        min_loss = min(loss for _, _, loss in minima)
        return next(candidate for candidate in minima if candidate[2] <= min_loss + 1e-3 or not self._is_descent)

    def find_minimum(self, point: Floats, max_passes: int, tolerance: float) -> tuple[Floats, LinearizedRows, float]:
        """Iterate from `point` until a step is under `tolerance` squared standard errors.

        Returns (point, linearized rows, loss).
        """
        linearized = self._linearize(point)
        loss, passes = self.compute_loss(point, linearized), PassController(max_passes, tolerance, self._is_robust)
        while not passes.is_exhausted:
            if not np.isfinite(loss) or linearized.effective_row_count < _MIN_ROWS_PER_TWO_TERMS * len(point) // 2:
                break
            step, distance = self._compute_step(point, linearized)
            if passes.has_converged(distance):
                break
            passes.record_pass(distance)
            point, linearized, loss = self.run_line_search(
                point, point + passes.step_size * step, loss + self.get_loss_tolerance(linearized)
            )
        return point, linearized, loss

    def _compute_step(self, point: Floats, linearized: LinearizedRows) -> tuple[Floats, float]:
        """Return (the Gauss-Newton step from `point`, its length in squared standard errors)."""
        term_count, output_count = point.shape
        z = linearized.z[:, : output_count + term_count].copy()
        z[:, :output_count] -= z[:, output_count:] @ point
        moments = self._accumulator.add_rows(
            self._accumulator.create_empty(z.shape[1]), linearized.steps, z, linearized.weights
        )[0]
        information, gradient = (
            moments.scatter[output_count:, output_count:],
            moments.scatter[output_count:, :output_count],
        )
        if (prior := self._prior) is not None:
            information, gradient = information + prior.precision, gradient + prior.precision @ (prior.centre - point)
        factor = factorize_information(information)
        forward = factor.solve_forward(gradient)
        explained = (forward**2).sum(axis=0) / (moments.scatter.diagonal()[:output_count] + 1e-300)
        return factor.solve_backward(forward), float(linearized.effective_row_count * explained.sum())


def compute_loss_increase(linearized: LinearizedRows, standard_errors: float) -> float:
    """Return the loss increase expected from moving every coefficient by `standard_errors`."""
    return float(standard_errors**2 * linearized.z.shape[1] / max(linearized.effective_row_count, 1.0))
