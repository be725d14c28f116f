"""ARX, ARMAX, output-error and Box-Jenkins models of one stream, in MATLAB's convention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cofit.common.errors import InputError
from cofit.common.limits import MAX_LAG
from cofit.common.prediction_error.polynomial import MAX_SIZE, PolynomialPredictor, make_monic
from cofit.common.readings import Floats
from cofit.estimators.arrays import convert_to_floats
from cofit.estimators.identifier import Identifier

Orders = int | Sequence[int]


class _PolynomialModel(Identifier):
    """A y = B/F u + C/D e + intercept, with theta = [a, b, c, d, f]. The options A to F set initial polynomials."""

    predictor: PolynomialPredictor

    def __init__(self, na: int, nb: Orders, nc: int, nd: int, nf: Orders, nk: Orders, options: dict[str, Any]) -> None:
        orders = {"na": na, "nb": nb, "nc": nc, "nd": nd, "nf": nf, "nk": nk}
        for name, order in orders.items():
            values = np.atleast_1d(order)
            if (
                values.dtype.kind not in "iu"
                or values.ndim > 1
                or not ((values >= 0) & (values <= MAX_LAG)).all()
                or (np.ndim(order) and name in ("na", "nc", "nd"))
            ):
                raise InputError(f"{name} must be an integer from 0 to {MAX_LAG:,}, not {order!r}")
        try:
            nb, nf, nk = (array.tolist() for array in np.broadcast_arrays(*np.atleast_1d(nb, nf, nk)))
        except ValueError:
            raise InputError("nb, nf and nk must each be one number, or have one for each input") from None
        if nb == [0] and nf == [0]:
            nb = nf = nk = []
        if 0 in nb or not 0 < na + sum(nb) + nc + nd + sum(nf) <= MAX_SIZE:
            raise InputError(
                f"the model must have 1 to {MAX_SIZE} parameters, and nb must be at least 1 for each input"
            )
        if options.get("direction") == "instrumental" and not nb:
            raise InputError("direction: instruments are outputs simulated from the inputs, so they need an input")
        predictor = PolynomialPredictor(na, nb, nc, nd, nf, nk, options.get("direction", "gauss-newton"))
        super().__init__(
            predictor, _build_initial_theta(predictor, {name: options.pop(name, None) for name in "ABCDF"}), **options
        )

    @property
    def A(self) -> Floats:
        return make_monic(self.theta[self.predictor.a])

    @property
    def B(self) -> Floats:
        """The input polynomial, with nk leading zeros. With several inputs it has one row per input."""
        return _stack_polynomials(self.predictor.get_numerators(self.theta))

    @property
    def C(self) -> Floats:
        return make_monic(self.theta[self.predictor.c])

    @property
    def D(self) -> Floats:
        return make_monic(self.theta[self.predictor.d])

    @property
    def F(self) -> Floats:
        """The input denominator. With several inputs it has one row per input."""
        return _stack_polynomials([make_monic(self.theta[theta_slice]) for theta_slice in self.predictor.f])

    @property
    def intercept(self) -> float:
        return self.predictor.compute_constant(self.theta, self._level, self._recursion.estimate[-1])

    def __repr__(self) -> str:
        polynomials = {name: getattr(self, name) for name in "ABCDF"}
        descriptions = [
            f"{name}={np.array2string(polynomial, precision=4, separator=', ')}"
            for name, polynomial in polynomials.items()
            if (polynomial.shape[-1] > 1 or (name == "B" and polynomial.size))
        ]
        return f"<{type(self).__name__} after {self.samples:,} samples: {', '.join(descriptions)}>"


class ARX(_PolynomialModel):
    """A y = B u + e. With nb = 0 it is an AR model. See `Identifier` for the options.

    >>> import numpy as np, cofit
    >>> model, y = cofit.ARX(na=1, nb=1), 0.0
    >>> for u in np.sin(np.arange(100.0) ** 2):
    ...     prediction = model.update(y, u)
    ...     y = 0.8 * y + 2 * u
    >>> model.A.round(6), model.B.round(6)
    (array([ 1. , -0.8]), array([0., 2.]))
    """

    def __init__(self, na: int, nb: Orders = 0, nk: Orders = 1, **options: Any) -> None:
        super().__init__(na, nb, 0, 0, 0, nk, options)


class ARMAX(_PolynomialModel):
    """A y = B u + C e. With nb = 0 it is an ARMA model. See `Identifier` for the options.

    >>> import numpy as np, cofit
    >>> e = np.random.default_rng(0).normal(size=5001)
    >>> cofit.ARMAX(na=0, nb=0, nc=1).fit(e[1:] + 0.6 * e[:-1]).C.round(1)
    array([1. , 0.6])
    """

    def __init__(self, na: int, nb: Orders = 0, nc: int = 0, nk: Orders = 1, **options: Any) -> None:
        super().__init__(na, nb, nc, 0, 0, nk, options)


class OE(_PolynomialModel):
    """y = B/F u + e. See `Identifier` for the options.

    >>> import cofit
    >>> cofit.OE(nb=1, nf=1, B=[0, 1], F=[1, -0.5]).simulate([1, 0, 0, 0])
    array([0.  , 1.  , 0.5 , 0.25])
    """

    def __init__(self, nb: Orders, nf: Orders, nk: Orders = 1, **options: Any) -> None:
        super().__init__(0, nb, 0, 0, nf, nk, options)


class BJ(_PolynomialModel):
    """y = B/F u + C/D e. See `Identifier` for the options.

    >>> import cofit
    >>> cofit.BJ(nb=1, nc=0, nd=1, nf=1, nk=2, B=[0, 0, 3], D=[1, -0.5]).theta
    array([ 3. , -0.5,  0. ])
    """

    def __init__(self, nb: Orders, nc: int, nd: int, nf: Orders, nk: Orders = 1, **options: Any) -> None:
        super().__init__(0, nb, nc, nd, nf, nk, options)


def _stack_polynomials(polynomials: list[Floats]) -> Floats:
    """Return `polynomials` as zero-padded rows, or as a 1-D array if there is only one."""
    max_length = max(map(len, polynomials), default=0)
    rows = np.array([np.pad(polynomial, (0, max_length - len(polynomial))) for polynomial in polynomials])
    return rows[0] if len(rows) == 1 else rows


def _build_initial_theta(predictor: PolynomialPredictor, initial_polynomials: dict[str, Any]) -> Floats:
    """Return theta from `initial_polynomials`, keyed "A" to "F". A polynomial that is None has zero coefficients."""
    theta = np.zeros(predictor.size)
    slices = {"A": [predictor.a], "B": predictor.b, "C": [predictor.c], "D": [predictor.d], "F": predictor.f}
    for name, polynomials in initial_polynomials.items():
        if polynomials is None:
            continue
        rows = list(polynomials) if np.iterable(polynomials) and any(map(np.ndim, polynomials)) else [polynomials]
        if len(rows) != len(slices[name]):
            raise InputError(f"{name}: give {len(slices[name])} polynomial(s), not {len(rows)}")
        prefixes = [[0.0] * delay for delay in predictor.delays] if name == "B" else [[1.0]] * len(rows)
        for row, theta_slice, prefix in zip(rows, slices[name], prefixes, strict=True):
            values, length = convert_to_floats(row, name).ravel(), len(prefix) + theta_slice.stop - theta_slice.start
            if len(values) < length or values[length:].any() or values[: len(prefix)].tolist() != prefix:
                raise InputError(f"{name}: for these orders it must have {length} numbers, starting with {prefix}")
            theta[theta_slice] = values[len(prefix) : length]
    return theta
