"""Input validation of cofit.ARX, ARMAX, OE, BJ and StateSpace."""

import numpy as np
import pytest

import cofit

from support.systems import ARMAX


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cofit.ARX(-1, 2), "na must be an integer"),
        (lambda: cofit.ARX(2.5, 2), "na must be an integer"),
        (lambda: cofit.ARX(0, 0), "1 to 256 parameters"),
        (lambda: cofit.OE([1, 2], [1, 2, 3]), "one for each input"),
        (lambda: cofit.OE(1, 1, F=[1, -1.1]), "poles within"),
        (lambda: cofit.OE(1, 1, B=[1, 1]), r"2 numbers, starting with \[0.0\]"),
        (lambda: cofit.ARX(1, 1, direction="newton"), "gauss-newton"),
        (lambda: cofit.ARX(1, direction="instrumental"), "need an input"),
        (lambda: cofit.ARX(1, 1, loss="l1"), "huber"),
        (lambda: cofit.ARX(1, 1, gain=0), "mu must be above 0"),
        (lambda: cofit.ARX(1, 1, forgetting=1.5), "at most 1"),
        (lambda: cofit.ARX(1, 1, beta=0), "beta must be above 0"),
        (lambda: cofit.ARX(1, 1, bounds=(1, 2)), "around the initial values"),
        (lambda: cofit.ARX(1, 1).update(1.0), "u is missing"),
        (lambda: cofit.ARX(1, 1).update([1, 2], [1, 2, 3]), r"need \(2, 1\)"),
        (lambda: cofit.ARX(1, 1).update(np.ones((3, 2)), np.ones(3)), "one output"),
        (lambda: cofit.ARX(1, 1).update("warm", 1), "y must be an array of real numbers"),
        (lambda: cofit.ARX(1, 1).update([1, 2], [1j, 2]), "complex"),
        (lambda: cofit.ARX(1, 1).update([1, 2], np.arange(2).astype("M8[s]")), "datetime"),
        (lambda: cofit.ARX(1, 1, gain=None), "mu must be above 0"),
        (lambda: cofit.ARX(1, 1, forgetting="0.9"), "at most 1"),
        (lambda: cofit.ARX(1, 1, beta="large"), "beta must be above 0"),
        (lambda: cofit.ARX(1, 1, intercept="none"), "True or False"),
        (lambda: cofit.ARX(1, 1, bounds=5), r"give \(low, high\)"),
        (lambda: cofit.ARX(1, 1, A=1), "must have 2 numbers"),
        (lambda: cofit.ARX(1, 1, A=[1, "x"]), "A must be an array of real numbers"),
        (lambda: cofit.ARX(1).compare([1, 2, 4], skip=-2), "skip must be"),
        (lambda: cofit.ARX(2, 2).fit([1, 2, 3], [3, 1, 2]), "too few"),
        (lambda: cofit.ARX(1).simulate([1.0]), "no free run"),
        (lambda: cofit.StateSpace(lambda theta: (theta, 1, 1), [0.5]), "returned 3 matrices"),
        (lambda: cofit.StateSpace(lambda theta: (np.eye(2), 1, 1, 0, 0), [0.5]), "shapes"),
        (lambda: cofit.StateSpace(lambda t: (t, 1, 1, 0, 0), [0.5], direction="pseudo-linear"), "polynomial model"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(cofit.InputError, match=message):
        call()


def test_rejected_sample_leaves_model_unchanged():
    data = ARMAX.generate_data(np.random.default_rng(0), 200)
    model, reference_model = ARMAX.create_estimator(), ARMAX.create_estimator()
    model.update(**data)
    reference_model.update(**data)
    for y, u in [(np.inf, 1.0), (1.0, -np.inf), ([1.0, 1e200], [1.0, 1.0])]:
        with pytest.raises(cofit.InputError, match="mark a missing value with NaN"):
            model.update(y, u)
    assert model.update(**data).tolist() == reference_model.update(**data).tolist()
