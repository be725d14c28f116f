"""The information matrix, and the linear operations that the network applies to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.linalg import blas

from cofit.common.readings import Floats, Steps


@dataclass(frozen=True, slots=True, eq=False)
class Moments:
    """Weighted sums over rows z = [y; phi]. The arrays are never modified in place, so they can be shared.

    The outputs come first, so the moments of a lower-order model are a leading block.
    """

    step: int
    """The reference step for forgetting: a row at step - 1 has age 0."""
    count: float
    """The number of rows, each multiplied by its mixing weight."""
    weight: float
    """Like `count`, with each row also multiplied by its own weight, including forgetting."""
    squares: float
    """Like `weight`, with the row weights squared. Standard errors require it."""
    mean: Floats
    scatter: Floats
    """G, the sum of z z' about the mean. Its regressor block is the paper's inverse of P, without the prior."""

    @property
    def width(self) -> int:
        return len(self.mean)

    def get_leading_block(self, width: int) -> Self:
        """Return the moments of the first `width` columns."""
        if width >= self.width:
            return self
        return replace(self, mean=self.mean[:width], scatter=self.scatter[:width, :width])

    def mirror_lower_triangle(self) -> Self:
        """Return the moments as a peer decodes them: only the lower triangle is sent, and rounding breaks symmetry."""
        return replace(self, scatter=np.where(np.tri(self.width, dtype=bool), self.scatter, self.scatter.T))

    def extend_columns(self, reference: Moments, outputs: int) -> Self:
        """Return moments as wide as `reference`, with each new column regressed on the old regressors as in
        `reference`.

        This is for rows that cannot be read again. Padding with zeros would bias the new coefficients toward 0.
        """
        old_columns = slice(outputs, self.width)
        scale = np.sqrt(reference.scatter.diagonal()[old_columns])[:, None]
        scale[scale == 0] = 1
        normal, cross = (
            reference.scatter[old_columns, old_columns] / scale / scale.T,
            reference.scatter[old_columns, self.width :] / scale,
        )
        slopes = np.linalg.lstsq(normal, cross, rcond=1e-12)[0] / scale
        transform = np.eye(self.width, reference.width)
        transform[old_columns, self.width :] = slopes
        new_mean = reference.mean[self.width :] + (self.mean[old_columns] - reference.mean[old_columns]) @ slopes
        return replace(self, mean=np.concatenate([self.mean, new_mean]), scatter=transform.T @ self.scatter @ transform)


class MomentAccumulator:
    """Creates and sums moments for one model's `forgetting` factor and `intercept` mode."""

    def __init__(self, forgetting: float, intercept: Literal["local", "shared", "none"]) -> None:
        self.forgetting = forgetting
        self.intercept = intercept

    def create_empty(self, width: int, step: int = 0) -> Moments:
        return Moments(step, 0.0, 0.0, 0.0, np.zeros(width), np.zeros((width, width)))

    def add_rows(
        self, site_moments: Moments, steps: Steps, z: Floats, weights: Floats | None = None
    ) -> tuple[Moments, Moments]:
        """Return (`site_moments` with the rows `z` at `steps` added, the increment to the network's moments)."""
        step = max(site_moments.step, int(steps[-1]) + 1)
        count = weight = squares = float(len(z))
        if self.forgetting < 1:
            decay_weights: Floats = np.power(self.forgetting, step - 1 - steps)
            weights = decay_weights if weights is None else weights * decay_weights
        if weights is not None:
            weight, squares = float(weights.sum()), float(weights @ weights)
        decay = self.forgetting ** (step - site_moments.step)
        previous_weight = decay * site_moments.weight
        batch_mean = mean = site_moments.mean
        shift = None
        if self.intercept != "none" and weight > 0:
            # Centring on a data value makes a constant column exactly 0, and avoids cancellation from offsets.
            origin = site_moments.mean if previous_weight else z[-1]
            z = z - origin
            shift = z[0].copy() if len(z) == 1 else (z.sum(axis=0) if weights is None else weights @ z) / weight
            z -= shift
            batch_mean, mean = origin + shift, origin + shift * (weight / (previous_weight + weight))
        if weights is not None:
            z = z * np.sqrt(weights)[:, None]
        added_scatter = within_scatter = np.dot(z.T, z)
        if shift is not None:
            between_weight = previous_weight * weight / (previous_weight + weight)  # Chan's update
            added_scatter = blas.dger(
                between_weight, shift, shift, a=within_scatter.T, overwrite_a=self.intercept == "local"
            ).T
        scatter = added_scatter + (site_moments.scatter if decay == 1 else decay * site_moments.scatter)
        return (
            Moments(
                step,
                site_moments.count + count,
                previous_weight + weight,
                decay**2 * site_moments.squares + squares,
                mean,
                scatter,
            ),
            Moments(
                step, count, weight, squares, batch_mean, added_scatter if self.intercept == "local" else within_scatter
            ),
        )

    def sum_weighted(self, terms: Sequence[tuple[float, Moments]], step: int = 0) -> Moments:
        """Return the sum of `terms`, which are (mixing weight, moments) pairs: equations (10) and (11).

        The sum is aged to the latest step, or to `step` if later, and has the columns common to all non-empty terms.
        """
        step = max(step, *[moments.step for _, moments in terms])
        terms = [term for term in terms if term[1].count] or terms[:1]
        width = min([len(moments.mean) for _, moments in terms])
        count = weight = squares = 0.0
        mean = terms[0][1].mean[:width]
        scatter = None
        for mixing_weight, moments in terms:
            decay = self.forgetting ** (step - moments.step)
            factor = mixing_weight * decay
            block = moments.scatter if len(moments.mean) == width else moments.scatter[:width, :width]
            if scatter is None:
                scatter = factor * block
            else:
                scatter += block if factor == 1 else factor * block
            added_weight = factor * moments.weight
            if self.intercept == "shared" and added_weight:
                shift = moments.mean[:width] - mean
                mean = mean + shift * (added_weight / (weight + added_weight)) if weight else moments.mean[:width]
                scatter += np.outer(shift, shift) * (weight * added_weight / (weight + added_weight))
            count += mixing_weight * moments.count
            weight += added_weight
            squares += factor * decay * moments.squares
        assert scatter is not None
        return Moments(step, count, weight, squares, mean, scatter)
