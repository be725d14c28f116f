"""Data frames, masked arrays and input validation in cofit.RLS."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from cofit import InputError
from cofit.estimators.rls import RLS


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_data_frame_column_names_are_recorded_and_checked(frame):
    model = RLS()
    table = frame({"a": [1, 0, 2, None], "b": [0.0, 1.0, 1.0, 1.0], "c": [0, 0, 0, 0], "y": [2, 3, 7, 100]})
    table = table.convert_dtypes() if frame is pd.DataFrame else table
    assert_allclose(model.update(table[["a", "b", "c"]], table["y"]), [0, 0, 7, np.nan])
    assert (list(model.feature_names_in_), model.unidentified_) == (["a", "b", "c"], ["c"])
    with pytest.raises(InputError, match="keep names and order"):
        model.predict(table[["b", "a", "c"]])


def test_masked_values_are_missing():
    assert RLS().fit([[1], [2], [3]], np.ma.masked_equal([2, -9, 6], -9)).coef_ == pytest.approx([2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.update([1.0, 2.0, 3.0], 1.0), "3 column.*had 2"),
        (lambda model: model.update(np.ones(2), np.ones(2)), "2 output.*had 1"),
        (lambda model: model.update(np.ones((3, 2)), np.ones(4)), "for each row"),
        (lambda model: model.update(np.ones((3, 2)), 1.0), "for each row"),
        (lambda model: model.update(["a", "b"], 1.0), "x must be an array of real numbers"),
        (lambda model: model.update(np.array([1j, 2]), 1.0), "complex"),
        (lambda model: model.update(np.ones((2, 2, 2)), np.ones(2)), "3 dimensions"),
        (lambda model: model.predict([[1.0]]), "1 column.*had 2"),
        (lambda model: model.fit([1.0, 2.0], [1.0, 2.0]), "reshape"),
        (lambda model: model.fit([[np.nan]], [1.0]), "no row"),
        (lambda model: model.set_params(forgeting=0.9), "did you mean 'forgetting'"),
        (lambda model: RLS().predict([1.0]), "no rows"),
        (lambda model: RLS().update(np.ones(500), np.ones(500)), "reshape"),
        (lambda model: RLS(forgetting=1.5).update(1, 1), "forgetting"),
        (lambda model: RLS(forgetting=0).update(1, 1), "forgetting"),
        (lambda model: RLS(beta=-1).update(1, 1), "beta"),
        (lambda model: RLS(intercept="none").update(1, 1), "intercept"),
    ],
)
def test_invalid_input_raises_descriptive_error_and_changes_no_state(call, message):
    model = RLS().fit(np.eye(2), [3.0, 4.0])
    with pytest.raises(InputError, match=message):
        call(model)
    assert (model.coef_.tolist(), model.n_samples_seen_) == ([3, 4], 2)
