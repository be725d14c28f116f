"""Forecasts of A(q) y = drive + C(q) e and their variances, from outputs with missing values."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cofit.common.estimation.rows import forward_fill
from cofit.common.limits import MAX_LAG
from cofit.common.prediction_error.filters import apply_inverse_filter
from cofit.common.readings import Floats

_DIFFUSE_VARIANCE = 1e6  # the prior variance of an output before the first row, relative to the noise variance
_KNOWN_VARIANCE = 1e-10  # a state with a lower relative variance is treated as exact
_MAX_SEGMENT_ELEMENTS = 1 << 20
_CONVERGENCE_ROWS = 64  # the typical number of rows until the variance of the past errors is negligible
_MAX_LANE_ELEMENTS = 1 << 15  # keeps the covariances of all lanes in the CPU cache
_MIN_LANES = 16  # with fewer, the extra pass for their initial states costs more than it saves


class KalmanFilter:
    """The state is the latest outputs followed by the latest errors, each newest first.

    It is therefore exact except after missing outputs, and only there does the covariance recursion run. Long
    segments of that recursion are split into lanes, which are filtered in parallel along the last array axis.
    """

    def __init__(self, a: Floats, c: Floats, noise_covariance: Floats) -> None:
        """`a` has shape (lags, outputs, outputs), `c` is scalar, and `noise_covariance` is the covariance of e."""
        self._output_count = output_count = len(noise_covariance)
        self.lag_count = len(a) - 1
        self._c, self._noise_covariance = c, noise_covariance
        self._output_state_size = output_size = self.lag_count * output_count
        error_blocks = (coefficient * np.eye(output_count) for coefficient in c[1:])
        self._observation = np.hstack([np.empty((output_count, 0)), *-a[1:], *error_blocks])
        self._state_size = size = self._observation.shape[1]
        # Each step forms the joint vector [y, e, previous state]. These indices select the next state from it.
        previous = 2 * output_count + np.arange(size)
        self._next_state_indices = np.concatenate(
            [
                np.concatenate([np.arange(output_count), previous])[:output_size],
                np.concatenate([output_count + np.arange(output_count), previous[output_size:]])[: size - output_size],
            ]
        )

    def forecast(self, measured: Floats, drive: Floats, horizon: int, is_warm: bool = False) -> tuple[Floats, Floats]:
        """Return each row's mean and variance, given the `measured` outputs up to `horizon` rows before it.

        Rows after the last output use all outputs. With `is_warm`, the first `lag_count` rows, which must be complete,
        and zero errors are the exact initial state. Otherwise the prior is diffuse.
        """
        row_count, output_count = measured.shape
        mean, variance, projection = np.zeros_like(drive), np.zeros(output_count), self._observation
        for lag, (state_gain, drive_gain, noise_gain) in enumerate(islice(self._iterate_responses(), horizon)):
            mean[lag:] += drive[: max(row_count - lag, 0)] @ drive_gain.T
            variance += self._compute_noise_variance(noise_gain)
            projection = state_gain
        if not self._state_size:
            return mean, np.broadcast_to(variance, mean.shape)
        means, variances = self._run_filter(measured, drive, np.vstack([self._observation, projection]), is_warm)
        is_present = ~np.isnan(measured)
        earlier_counts = is_present.cumsum(axis=0) - is_present
        means[earlier_counts.min(axis=1) < self.lag_count] = np.nan
        is_future = (np.arange(row_count) > np.flatnonzero(is_present.any(axis=1)).max(initial=-1))[:, None]
        one_step, multi_step = slice(output_count), slice(output_count, None)
        return (
            np.where(is_future, drive + means[:, one_step], mean + _shift_rows(means[:, multi_step], horizon - 1)),
            np.where(
                is_future,
                self._noise_covariance.diagonal() + variances[:, one_step],
                variance + _shift_rows(variances[:, multi_step], horizon - 1),
            ),
        )

    def simulate(self, measured: Floats, drive: Floats, start: int) -> tuple[Floats, Floats]:
        """Return the mean and variance of the free run from row `start`, or from after the first `measured` outputs.

        If an output has no value at all, the run begins in the steady state.
        """
        (row_count, output_count), lag_count = measured.shape, self.lag_count
        responses = islice(self._iterate_responses(), min(row_count, MAX_LAG))
        horizon_variances = np.cumsum([self._compute_noise_variance(gain) for *_, gain in responses], axis=0)
        feedback = self._observation[:, : self._output_state_size].reshape(output_count, lag_count, output_count)
        y = np.full((row_count + lag_count, output_count), np.nan)
        variance, is_present = np.full(measured.shape, horizon_variances[-1]), ~np.isnan(measured)
        if lag_count and is_present.any(axis=0).all():
            start = min(max(start, int(is_present.argmax(axis=0).max()) + lag_count), row_count)
            y[start : start + lag_count] = forward_fill(measured)[max(start - lag_count, 0) : start][:lag_count]
            variance[start : start + len(horizon_variances)] = horizon_variances[: row_count - start]
        elif lag_count:
            y[start : start + lag_count] = np.linalg.lstsq(np.eye(output_count) - feedback.sum(axis=1), drive[start])[0]
        oldest_first = feedback[:, ::-1].reshape(output_count, -1)
        for row in range(start, row_count):
            y[row + lag_count] = drive[row] + oldest_first @ y[row : row + lag_count].ravel()
        y[: start + lag_count] = np.nan
        return y[lag_count:], variance

    def _iterate_responses(self) -> Iterator[tuple[Floats, Floats, Floats]]:
        """Yield the gains of y[t + j] from the state before t, from drive[t] and from e[t], for j = 0, 1, ..."""
        output_count = self._output_count
        state_gain, drive_gain, noise_gain = self._observation, np.eye(output_count), np.eye(output_count)
        while True:
            yield state_gain, drive_gain, noise_gain
            joint_gain = np.zeros((output_count, 2 * output_count + self._state_size))
            joint_gain[:, self._next_state_indices] = state_gain
            drive_gain = joint_gain[:, :output_count]
            state_gain = drive_gain @ self._observation + joint_gain[:, 2 * output_count :]
            noise_gain = drive_gain + joint_gain[:, output_count : 2 * output_count]

    def _compute_noise_variance(self, noise_gain: Floats) -> Floats:
        variance: Floats = (noise_gain @ self._noise_covariance * noise_gain).sum(axis=1)
        return variance

    def _run_filter(self, measured: Floats, drive: Floats, projections: Floats, is_warm: bool) -> tuple[Floats, Floats]:
        """Return the mean and variance of `projections` times the state before each row."""
        (row_count, output_count), size = measured.shape, self._state_size
        means, variances = np.zeros((2, row_count, len(projections)))
        scale = np.tile(self._noise_covariance.diagonal(), size // output_count)
        if is_warm:
            row, state, covariance = self.lag_count, np.zeros(size), np.zeros((size, size))
            state[: self._output_state_size] = measured[:row][::-1].ravel()
        else:
            is_output = np.arange(size) < self._output_state_size
            first_outputs = np.nan_to_num(forward_fill(measured[::-1])[-1])
            row, state = 0, np.where(is_output, np.resize(first_outputs, size), 0.0)
            covariance = np.diag(scale * np.where(is_output, _DIFFUSE_VARIANCE, 1))
        missing_rows = np.append(np.flatnonzero(np.isnan(measured).any(axis=1)), row_count)
        # Nearby missing rows form one segment, with the rows between them and `tail_length` rows after them.
        max_lanes = _MAX_LANE_ELEMENTS // size**2
        tail_length = self.lag_count + 1 + _CONVERGENCE_ROWS * (len(self._c) > 1)
        merge_distance = tail_length * max(1, max_lanes // _CONVERGENCE_ROWS)
        is_segment_end = np.diff(missing_rows, append=row_count + merge_distance) >= merge_distance
        segment_stops = missing_rows[is_segment_end] + tail_length
        while row < row_count:
            next_missing = missing_rows[missing_rows.searchsorted(row)]
            max_stop = min(row_count, row + max(1, _MAX_SEGMENT_ELEMENTS // size))
            if next_missing > row and (covariance.diagonal() <= _KNOWN_VARIANCE * scale).all():
                segment = slice(row, min(next_missing, max_stop))
                states = self._compute_exact_states(state, measured[segment], drive[segment])
                means[segment], state = states[:-1] @ projections.T, states[-1]
            else:
                stop = row + tail_length
                if next_missing < stop:
                    stop = int(segment_stops[segment_stops.searchsorted(next_missing, "right")])
                length = min(max_stop, stop) - row
                # A Python-level step costs about the same for many lanes as for one.
                lane_count = min(2 * math.isqrt(length), max_lanes)
                lane_count = lane_count if lane_count >= _MIN_LANES else 1
                segment = slice(row, row + length - length % lane_count)
                y, lane_drive, lane_means, lane_variances = (
                    values[segment].reshape(lane_count, -1, values.shape[1]).transpose(1, 2, 0)
                    for values in (measured, drive, means, variances)
                )
                states, covariances = self._compute_lane_starts(state, covariance, y[..., :-1], lane_drive[..., :-1])
                for index in range(len(y)):
                    lane_means[index] = projections @ states[:, 0]
                    cross = _multiply_lanes(projections, covariances)
                    lane_variances[index] = np.einsum("ps,psl->pl", projections, cross)
                    states, covariances, _ = self._advance_lanes(states, covariances, y[index], lane_drive[index])
                state, covariance = states[:, 0, -1], covariances[..., -1]
            row = int(segment.stop)
        return means, np.maximum(variances, 0)

    def _compute_lane_starts(
        self, state: Floats, covariance: Floats, measured: Floats, drive: Floats
    ) -> tuple[Floats, Floats]:
        """Return the state and covariance before each of the consecutive lanes, and after the last.

        Each lane is filtered from a symbolic, exact initial state x, so its means and innovations are linear in [1; x].
        The innovations' Gram matrix is the lane's information about x, and the means propagate x to the lane's end.
        """
        size, lane_count = self._state_size, measured.shape[-1]
        starts = [(state, covariance)]
        if lane_count:
            means = np.repeat(np.eye(size, 1 + size, 1)[..., None], lane_count, axis=2)
            covariances, grams = np.zeros((size, size, lane_count)), np.zeros((1 + size, 1 + size, lane_count))
            for y, row_drive in zip(measured, drive, strict=True):
                means, covariances, innovations = self._advance_lanes(means, covariances, y, row_drive)
                grams += np.einsum("oil,ojl->ijl", innovations, innovations)
            by_lane = (np.moveaxis(values, 2, 0) for values in (means, covariances, grams))
            for mean, lane_covariance, gram in zip(*by_lane, strict=True):
                covariance = np.linalg.solve(np.eye(size) + covariance @ gram[1:, 1:], covariance)
                state = state - covariance @ (gram[1:, 0] + gram[1:, 1:] @ state)
                state = mean[:, 0] + mean[:, 1:] @ state
                covariance = lane_covariance + mean[:, 1:] @ covariance @ mean[:, 1:].T
                starts.append((state, covariance))
        start_states, start_covariances = (np.stack(values, axis=-1) for values in zip(*starts, strict=True))
        return start_states[:, None], start_covariances

    def _advance_lanes(
        self, states: Floats, covariances: Floats, measured: Floats, drive: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Filter one row of each lane, and return the next states, their covariances and the standardized innovations.

        `measured` and `drive` enter column 0 of `states`. Any further columns are derivatives by the initial state.
        """
        output_count, cross = self._output_count, _multiply_lanes(self._observation, covariances)
        y, e, previous = slice(output_count), slice(output_count, 2 * output_count), slice(2 * output_count, None)
        mean = np.zeros((2 * output_count + self._state_size, *states.shape[1:]))
        innovations = np.zeros((output_count, *states.shape[1:]))
        mean[y], mean[previous] = _multiply_lanes(self._observation, states), states
        mean[y, 0] += drive
        joint = np.empty((len(mean), len(mean), drive.shape[-1]))
        joint[e] = joint[:, e] = 0
        joint[y, e] = joint[e, y] = joint[e, e] = self._noise_covariance[..., None]
        joint[y, previous], joint[previous, y], joint[previous, previous] = cross, cross.swapaxes(0, 1), covariances
        joint[y, y] = self._observation @ cross + joint[e, e]
        for output, is_present in enumerate(~np.isnan(measured)):
            reading = np.zeros(states.shape[1:])
            reading[0] = measured[output]
            error, variance = np.where(is_present, reading - mean[output], 0), joint[output, output]
            gain, innovations[output] = joint[output] / variance * is_present, error / np.sqrt(variance)
            mean += gain[:, None] * error
            joint -= gain[:, None] * joint[output]
            np.copyto(mean[output], reading, where=is_present)
            joint[:, output] *= ~is_present
        indices = self._next_state_indices
        return mean[indices], joint.take(indices, 0).take(indices, 1), innovations

    def _compute_exact_states(self, state: Floats, measured: Floats, drive: Floats) -> Floats:
        """Return the state before each row and after the last, for an exact `state` and complete `measured` rows."""
        output_size = self._output_state_size
        output_states = _build_lag_windows(state[:output_size], measured)
        if output_size == self._state_size:
            return output_states
        past_errors = state[output_size:]
        residuals = (measured - drive - output_states[:-1] @ self._observation[:, :output_size].T)[:, 0]
        carryover = np.convolve(past_errors[::-1], self._c)[len(past_errors) :][: len(measured)]
        residuals[: len(carryover)] -= carryover
        errors = apply_inverse_filter(residuals, self._c)[:, None]
        return np.hstack([output_states, _build_lag_windows(past_errors, errors)])


def _multiply_lanes(matrix: Floats, lanes: Floats) -> Floats:
    product: Floats = (matrix @ lanes.reshape(len(lanes), -1)).reshape(-1, *lanes.shape[1:])
    return product


def _build_lag_windows(initial: Floats, rows: Floats) -> Floats:
    """Return the newest-first window `initial`, and its contents after each of `rows` is shifted in."""
    newest_first = np.concatenate([rows[::-1].ravel(), initial])
    return sliding_window_view(newest_first, len(initial))[:: -rows.shape[1]]


def _shift_rows(values: Floats, lag: int) -> Floats:
    return np.concatenate([np.full((lag, values.shape[1]), np.nan), values])[: len(values)]
