"""`cofit.RLS`: recursive least squares on one stream."""

import math
import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController
lazy from sklearn.utils import InputTags, RegressorTags, Tags, TargetTags

from cofit.common.errors import InputError, format_suggestion
from cofit.common.limits import MAX_OUTPUTS, MAX_TERMS
from cofit.common.readings import Floats
from cofit.estimators.arrays import convert_to_floats
from cofit.estimators.one_stream.stream import MIN_BLOCK_ROWS, RecursiveFit

_FLOAT_DTYPE = np.dtype(float)
_DEFAULTS = {"forgetting": 1.0, "intercept": False, "beta": None}


class NotFittedError(InputError, AttributeError):
    """Also an AttributeError, as in scikit-learn, so that `hasattr(model, "coef_")` works."""


class RLS:
    """The exact least-squares fit after every row. It is scale-invariant and needs no prior.

    A row's weight is `forgetting`^age, with age in learned rows. `beta` adds the paper's prior, P0 = beta I about 0,
    which decays like a row and excludes the intercept. Parameters take effect at the first row, or at `fit`.

    >>> import cofit
    >>> model = cofit.RLS(intercept=True)
    >>> model.update([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).round(9)
    array([0., 1., 5.])
    >>> round(model.update([3.0], 7.0), 9)
    7.0
    >>> model.coef_.round(9), round(model.intercept_, 9)
    (array([2.]), 1.0)
    """

    _stream: RecursiveFit | None = None
    _column_names: list[str] | None = None
    _is_y_flat = True
    """Whether y has no output axis."""
    _fast_path_shape: tuple[int] | None = None
    """The shape of an x that can skip validation when y is a float."""

    def __init__(self, forgetting: float = 1.0, intercept: bool = False, beta: float | None = None) -> None:
        self.forgetting, self.intercept, self.beta = forgetting, intercept, beta

    def update(self, x: ArrayLike, y: ArrayLike) -> Any:
        """Learn one row (1-D x) or many. Returns the prediction made before each row was learned, shaped like y.

        A row with NaN or infinity is skipped. If only its y is missing, it is still predicted.
        """
        if (
            type(x) is np.ndarray
            and x.shape == self._fast_path_shape
            and x.dtype is _FLOAT_DTYPE
            and isinstance(y, float)
        ):
            return self._stream.update_row(x, float(y))
        stream, rows, outputs, shape = self._prepare_rows(x, y)
        if not shape:
            return stream.update_row(rows[0], outputs.item())
        with _limit_blas_threads(len(rows)):
            return stream.update(rows, outputs).reshape(shape)

    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the rows `X` and `y`. For many rows it is faster than `update`, because it computes no predictions."""
        stream, rows, outputs, _ = self._prepare_rows(X, y)
        with _limit_blas_threads(len(rows)):
            stream.learn_rows(rows, outputs)
        return self

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Discard the current fit, and learn the rows `X` and `y`."""
        if np.ndim(X) != 2:
            raise InputError("fit takes rows by columns; reshape a single column with X.reshape(-1, 1)")
        new_model = RLS(self.forgetting, self.intercept, self.beta).partial_fit(X, y)
        if not new_model.n_samples_seen_:
            raise InputError("there is no row without a missing value to fit")
        vars(self).update(vars(new_model))
        return self

    def predict(self, X: ArrayLike) -> Any:
        """Return the prediction for one row (1-D `X`) or many. A row that contains NaN gives NaN."""
        stream, rows = self._get_fitted_stream(), _convert_array(X, "x")
        self._check_columns(X, rows, stream)
        predictions = stream.predict(np.atleast_1d(rows))
        if not self._is_y_flat:
            return predictions
        return predictions[:, 0] if rows.ndim == 2 else predictions.item()

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return R squared over the rows of `X` and `y` without NaN, averaged over the outputs."""
        rows, actual = _reshape_to_rows(_convert_array(X, "x"), _convert_array(y, "y"))
        errors = actual - np.reshape(self.predict(X), (len(rows), -1))
        is_complete = np.isfinite(errors).all(axis=1)
        if not is_complete.any():
            raise InputError("no row can be scored: each has a NaN in x or in y")
        mean_squared_error, variance = (errors[is_complete] ** 2).mean(axis=0), actual[is_complete].var(axis=0)
        return float(
            1 - np.divide(mean_squared_error, variance, out=(mean_squared_error > 0) * 1.0, where=variance != 0).mean()
        )

    @property
    def coef_(self) -> Floats:
        """The coefficient of each column of x, in one row per output if y has an output axis. Warns of
        `unidentified_`.
        """
        equations = self._get_fitted_stream().equations
        if self.n_samples_seen_ >= equations.term_count and not equations.factor.identified.all():
            names = ", ".join(self.unidentified_)
            warnings.warn(f"the data can't identify {names}: left out of the fit, and 0 in coef_", RuntimeWarning, 2)
        coefficients = equations.theta[equations.intercept_count :].T.copy()
        return coefficients[0] if self._is_y_flat else coefficients

    @property
    def intercept_(self) -> Any:
        equations = self._get_fitted_stream().equations
        intercept = equations.y_mean - equations.x_mean @ equations.theta[equations.intercept_count :]
        return intercept.item() if self._is_y_flat else intercept

    @property
    def unidentified_(self) -> list[str]:
        """The columns that are collinear with earlier columns so far, by data frame name or as x0, x1, ..."""
        equations = self._get_fitted_stream().equations
        missing = np.flatnonzero(~equations.factor.identified[equations.intercept_count :])
        return [self._column_names[index] if self._column_names else f"x{index}" for index in missing]

    @property
    def n_samples_seen_(self) -> int:
        """The number of rows learned, excluding skipped rows."""
        return self._get_fitted_stream().row_count

    @property
    def n_features_in_(self) -> int:
        return self._get_fitted_stream().input_count

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if self._column_names is None:
            raise NotFittedError("this RLS has seen no column names")
        return np.array(self._column_names, object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def set_params(self, **parameters: Any) -> Self:
        for name in parameters.keys() - _DEFAULTS.keys():
            raise InputError(f"RLS has no parameter {name!r}; {format_suggestion(name, _DEFAULTS)}")
        vars(self).update(parameters)
        return self

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.get_params().items() if value != _DEFAULTS[name]]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream is not None

    def __sklearn_tags__(self) -> Any:
        target = TargetTags(required=True, multi_output=True)
        return Tags("regressor", target, regressor_tags=RegressorTags(), input_tags=InputTags(allow_nan=True))

    def _get_fitted_stream(self) -> RecursiveFit:
        if self._stream is None:
            raise NotFittedError("this RLS has seen no rows; call update or fit first")
        return self._stream

    def _prepare_rows(self, x: Any, y: Any) -> tuple[RecursiveFit, Floats, Floats, tuple[int, ...]]:
        """Validate `x` and `y`, and return (stream, 2-D x, 2-D y, shape of `y`). Invalid input changes no state."""
        x_array, y_array = _convert_array(x, "x"), _convert_array(y, "y")
        rows, outputs = _reshape_to_rows(x_array, y_array)
        if self._stream is None:
            self._stream = self._create_stream(rows.shape[1], outputs.shape[1])
            self._column_names, self._is_y_flat = _get_column_names(x), y_array.ndim < max(x_array.ndim, 1)
            self._fast_path_shape = (rows.shape[1],) if outputs.shape[1] == 1 else None
        stream = self._stream
        self._check_columns(x, rows, stream)
        if outputs.shape[1] != stream.output_count:
            raise InputError(
                f"y has {outputs.shape[1]} output(s) for each row, and earlier rows had {stream.output_count}"
            )
        return stream, rows, outputs, y_array.shape

    def _create_stream(self, input_count: int, output_count: int) -> RecursiveFit:
        """Validate the parameters and the dimensions, and return an empty fit."""
        if not (isinstance(self.forgetting, Real) and 0 < float(self.forgetting) <= 1):
            raise InputError(f"forgetting must be above 0 and at most 1, not {self.forgetting!r}")
        if not (self.beta is None or (isinstance(self.beta, Real) and 0 < float(self.beta) < math.inf)):
            raise InputError(f"beta must be a number above 0, or None for no prior, not {self.beta!r}")
        if self.intercept not in (True, False):
            raise InputError(f"intercept must be True or False, not {self.intercept!r}")
        if not (0 < input_count <= MAX_TERMS and 0 < output_count <= MAX_OUTPUTS):
            raise InputError(
                f"a row has {input_count:,} column(s) in x and {output_count:,} in y; give 1 to {MAX_TERMS:,} and 1 to "
                f"{MAX_OUTPUTS}. A 1-D x is one row: reshape a single column with x.reshape(-1, 1)"
            )
        beta = None if self.beta is None else float(self.beta)
        return RecursiveFit(input_count, output_count, float(self.forgetting), bool(self.intercept), beta)

    def _check_columns(self, x: Any, rows: Floats, stream: RecursiveFit) -> None:
        """Raise InputError unless `x` has the column count and column names of the earlier rows."""
        if (column_count := rows.shape[-1] if rows.ndim else 1) != stream.input_count:
            raise InputError(
                f"x has {column_count:,} column(s), and earlier rows had {stream.input_count:,}; a 1-D x is one row"
            )
        if self._column_names and (names := _get_column_names(x)) and names != self._column_names:
            raise InputError(
                f"x has the columns {names}, and earlier rows had {self._column_names}; keep names and order"
            )


def _convert_array(values: Any, name: str) -> Floats:
    array = convert_to_floats(values, name)
    if array.ndim > 2:
        raise InputError(f"{name} has {array.ndim} dimensions; give one row, or rows by columns")
    return array


def _reshape_to_rows(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return `x` and `y` as 2-D arrays with the same row count, or raise InputError."""
    if x.ndim < 2 and y.ndim < 2:
        return x.reshape(1, -1), y.reshape(1, -1)
    if x.ndim < 2 or y.shape[:1] != x.shape[:1]:
        raise InputError(f"x has shape {x.shape} and y {y.shape}; give one y, or one row of y, for each row of x")
    return x, y if y.ndim == 2 else y[:, None]


def _get_column_names(x: Any) -> list[str] | None:
    """Return the column names if `x` is a data frame or a row of one with string labels, otherwise None."""
    names = list(getattr(x, "columns", x.index if hasattr(x, "iloc") else ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _limit_blas_threads(row_count: int) -> AbstractContextManager[Any]:
    """Return a context that limits BLAS to one thread: on small matrices numpy's and scipy's thread pools contend."""
    return (
        nullcontext()
        if row_count < MIN_BLOCK_ROWS or "OPENBLAS_NUM_THREADS" in os.environ
        else _get_blas_pools().limit(limits=1)
    )


@cache
def _get_blas_pools() -> Any:
    return ThreadpoolController().select(user_api="blas")
