"""Recursive identification of one stream, for any predictor."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, get_args, overload

import numpy as np
from numpy.typing import ArrayLike

from cofit.common.config.model import MAX_MU
from cofit.common.errors import InputError, format_suggestion
from cofit.common.prediction_error.gain import Gain
from cofit.common.prediction_error.polynomial import Direction
from cofit.common.prediction_error.predictor import MAX_RADIUS, Predictor
from cofit.common.prediction_error.recursion import PredictionErrorRecursion
from cofit.common.prediction_error.recursion_inputs import RecursionOptions, check_readings, convert_to_rows
from cofit.common.prediction_error.state_space import MatrixFunction, StateSpacePredictor
from cofit.common.prediction_error.stream import PredictorLinearizer, count_warmup_rows
from cofit.common.readings import Floats
from cofit.estimators.arrays import convert_to_floats

_NUMBER_TYPES = (int, float, np.integer, np.floating)


class Fits(NamedTuple):
    """Fit percentages as defined by MATLAB's `compare`: 100 (1 - |y - model| / |y - mean|)."""

    one_step: float
    free_run: float


class Identifier:
    """The general recursion, for any `Predictor`, starting at `theta`.

    direction: "gauss-newton" or "stochastic-gradient"; the polynomial models add "pseudo-linear" and "instrumental".
    loss: "squared", or "huber" against outliers.
    gain: "startup" forgets at first and tends to 1/t; "auto" also relinearizes its latest samples whenever
        theta has moved; a number mu gives mu/t.
    forgetting: a sample's weight is forgetting^age.
    intercept: whether y and u may have offsets.
    beta: the prior variance of theta divided by the noise variance. If None, theta only initializes the search.
    bounds: (low, high) for theta, each a number or one for each entry.
    """

    def __init__(
        self,
        predictor: Predictor,
        theta: ArrayLike,
        *,
        direction: Direction = "gauss-newton",
        loss: Literal["squared", "huber"] = "squared",
        gain: Gain = "auto",
        forgetting: float = 1.0,
        intercept: bool = True,
        beta: float | None = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        initial_theta = convert_to_floats(theta, "theta").flatten()
        _check_choice("direction", direction, get_args(Direction))
        _check_choice("loss", loss, ["squared", "huber"])
        if direction in ("pseudo-linear", "instrumental") and direction != getattr(predictor, "direction", None):
            raise InputError(f"direction: {direction!r} needs a polynomial model; this predictor gives its gradient")
        if isinstance(gain, str):
            _check_choice("gain", gain, ["auto", "startup"])
        elif not (isinstance(gain, _NUMBER_TYPES) and 0 < gain <= MAX_MU):
            raise InputError(f"gain: mu must be above 0 and at most {MAX_MU}, not {gain!r}")
        if not (isinstance(forgetting, _NUMBER_TYPES) and 0 < forgetting <= 1):
            raise InputError(f"forgetting must be above 0 and at most 1, not {forgetting!r}")
        if beta is not None and not (isinstance(beta, _NUMBER_TYPES) and beta > 0):
            raise InputError(f"beta must be above 0, not {beta!r}")
        if intercept not in (True, False):
            raise InputError(f"intercept must be True or False, not {intercept!r}")
        if not predictor.contains(initial_theta):
            raise InputError(f"the initial values must be finite, and keep the predictor's poles within {MAX_RADIUS}")
        limits = None if bounds is None else _parse_bounds(bounds, initial_theta)
        self.predictor = predictor
        self._recursion = PredictionErrorRecursion(
            predictor,
            initial_theta,
            RecursionOptions(direction, loss == "huber", gain, forgetting, intercept, beta, limits),
        )

    @overload
    def update(self, y: float, u: ArrayLike | None = None) -> float: ...
    @overload
    def update(self, y: ArrayLike, u: ArrayLike | None = None) -> Floats: ...
    def update(self, y: Any, u: Any = None) -> Any:
        """Learn one or more samples, and return the a priori prediction of each `y`. NaN is a missing value."""
        if isinstance(y, float) and isinstance(u, float) and self.predictor.inputs == 1:
            return self._recursion.update(np.array((y, u)))
        predictions = [self._recursion.update(reading) for reading in self._build_readings(y, u)]
        return predictions[0] if np.ndim(y) == 0 else np.array(predictions)

    def fit(self, y: ArrayLike, u: ArrayLike | None = None) -> Self:
        """Replace the estimate by the offline fit to `y` and `u`, counting each sample once. `update` can follow."""
        readings, parameter_count = self._build_readings(y, u), self._recursion.size
        if (complete_count := int((~np.isnan(readings).any(axis=1)).sum())) < (
            required_count := 2 * parameter_count + max(self.predictor.memory)
        ):
            raise InputError(
                f"{complete_count} complete samples are too few to fit {parameter_count} parameters; "
                f"give at least {required_count}"
            )
        self._recursion.fit(readings)
        return self

    def predict(self, y: ArrayLike, u: ArrayLike | None = None) -> Floats:
        """Return the one-step predictions of a separate series `y` with inputs `u`. The model is unchanged."""
        recursion, readings = self._recursion, self._build_readings(y, u)
        if not len(readings):
            return np.empty(0)
        linearizer = PredictorLinearizer(self.predictor, False, recursion.options.is_robust)
        linearizer.level = self._level
        rows = convert_to_rows(0, readings)
        return linearizer.linearize_rows(rows, self.theta[:, None], recursion.estimate[-1:]).predictions[:, 0]

    def simulate(self, u: ArrayLike) -> Floats:
        """Return y simulated from `u` alone.

        The simulation starts in steady state at the median of the first learned samples, or at 0.
        """
        if not self.predictor.inputs:
            raise InputError("a model without inputs has no free run; use `predict`")
        return self._simulate_readings(self._build_readings(np.zeros(len(np.atleast_1d(u))), u))

    def compare(self, y: ArrayLike, u: ArrayLike | None = None, skip: int | None = None) -> Fits:
        """Return the fit percentages on `y` and `u`, without the first `skip` samples (default: 10%, at most 100)."""
        readings = self._build_readings(y, u)
        skip = count_warmup_rows(len(readings)) if skip is None else skip
        if not (isinstance(skip, int | np.integer) and 0 <= skip < len(readings)):
            raise InputError(f"skip must be an integer from 0 to {len(readings) - 1}, not {skip!r}")
        present_indices = skip + np.flatnonzero(~np.isnan(readings[skip:, 0]))
        actual = readings[present_indices, 0]
        if not (len(actual) and np.ptp(actual)):
            raise InputError("y does not vary in these samples, so the fit percentage is undefined")
        total_deviation = np.linalg.norm(actual - actual.mean())
        predictions, simulation = self.predict(y, u), self._simulate_readings(readings)
        error_norms = [np.linalg.norm(actual - outputs[present_indices]) for outputs in (predictions, simulation)]
        return Fits(*(float(100 * (1 - error_norm / total_deviation)) for error_norm in error_norms))

    @property
    def theta(self) -> Floats:
        return self._recursion.theta.copy()

    @property
    def covariance(self) -> Floats:
        return self._recursion.covariance

    @property
    def stderr(self) -> Floats:
        """The standard error of each entry of theta, or NaN for an unidentified entry."""
        return np.sqrt(self.covariance.diagonal())

    @property
    def noise_variance(self) -> float:
        return self._recursion.noise_variance

    @property
    def samples(self) -> int:
        return self._recursion.step

    @property
    def projections(self) -> int:
        """The number of updates that were projected back into the model set."""
        return self._recursion.projection_count

    @property
    def _level(self) -> Floats:
        level: Floats = np.nan_to_num(self._recursion.linearizer.level)
        return level

    def _simulate_readings(self, readings: Floats) -> Floats:
        if not len(readings):
            return np.empty(0)
        return self._recursion.linearizer.simulate_free_run(
            self.theta, self._recursion.estimate[-1], convert_to_rows(0, readings)
        )

    def _build_readings(self, y: Any, u: Any) -> Floats:
        """Validate the shapes of `y` and `u`, and return one row [y, u1, ...] per sample."""
        outputs, inputs = convert_to_floats(y, "y"), convert_to_floats([] if u is None else u, "u")
        sample_count, input_count = outputs.size, self.predictor.inputs
        if outputs.shape[1:] not in ((), (1,)):
            raise InputError(
                f"y has the shape {outputs.shape}; the model has one output, so give one number for each sample"
            )
        if (
            inputs.size != sample_count * input_count
            or (inputs.squeeze().ndim > 1 and inputs.shape != (sample_count, input_count))
            or (inputs.squeeze().ndim == 1 and min(sample_count, input_count) > 1)
        ):
            raise InputError(
                f"u {'is missing' if u is None else f'has the shape {inputs.shape}'}, and {sample_count} sample(s) "
                f"of the model's {input_count} input(s) need ({sample_count}, {input_count}); "
                "for several inputs, give nb as a list"
            )
        readings = np.empty((sample_count, 1 + input_count))
        readings[:, 0], readings[:, 1:] = outputs.ravel(), inputs.reshape(sample_count, input_count)
        if sample_count > 1:  # Validate all samples first, so that an invalid one leaves the model unchanged.
            check_readings(readings)
        return readings


class StateSpace(Identifier):
    """x(t+1) = A x + B u + K e, y = C x + D u + e, where `matrices(theta)` returns (A, B, C, D, K).

    >>> import numpy as np, cofit
    >>> u = np.sign(np.sin(np.arange(300) / 5))
    >>> y = np.convolve(u, 2 * 0.9 ** np.arange(300))[:300]
    >>> tank = cofit.StateSpace(lambda theta: (theta[0], theta[1], 1, 0, 0), [0.5, 1.0], intercept=False)
    >>> tank.fit(y[:-1], u[1:]).theta.round(2)
    array([0.9, 2. ])
    """

    def __init__(self, matrices: MatrixFunction, theta: ArrayLike, **options: Any) -> None:
        super().__init__(StateSpacePredictor(matrices, convert_to_floats(theta, "theta").flatten()), theta, **options)


def _parse_bounds(bounds: Any, initial_theta: Floats) -> tuple[Floats, Floats]:
    """Return `bounds` as (low, high) arrays. Raises InputError unless they enclose `initial_theta`."""
    limits = [convert_to_floats(limit, "bounds").flatten() for limit in bounds] if np.iterable(bounds) else []
    if not (
        len(limits) == 2
        and all(limit.size in (1, len(initial_theta)) for limit in limits)
        and ((limits[0] <= initial_theta) & (initial_theta <= limits[1])).all()
    ):
        raise InputError(f"bounds: give (low, high), each 1 or {len(initial_theta)} numbers, around the initial values")
    return limits[0], limits[1]


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name}: {value!r} is unknown; {format_suggestion(str(value), choices)}")
