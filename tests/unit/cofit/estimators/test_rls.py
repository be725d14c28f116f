"""cofit.RLS compared with a batch least-squares fit at every row."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cofit import InputError
from cofit.estimators.rls import RLS

from support import nist
from support.literal_algorithm import run_algorithm_1


def update_at_once(model, x, y):
    return model.update(x, y)


def update_by_row(model, x, y):
    return np.array([model.update(row, value) for row, value in zip(x, y, strict=True)])


def update_in_batches(model, x, y):
    boundaries = np.cumsum(np.random.default_rng(1).choice([0, 1, 7, 70, 300], len(x)))
    return np.concatenate(
        [model.update(x[a:b], y[a:b]) for a, b in pairwise([0, *boundaries[boundaries < len(x)], len(x)])]
    )


parametrize_update = pytest.mark.parametrize("update", [update_at_once, update_by_row, update_in_batches])


def generate_regression(row_count=400, term_count=4, seed=0, noise=0.1):
    random = np.random.default_rng(seed)
    x, true_coefficients = random.normal(size=(row_count, term_count)), np.arange(1.0, term_count + 1)
    return x, x @ true_coefficients + noise * random.normal(size=row_count)


def fit_batch(x, y, forgetting=1.0, intercept=False, beta=None):
    """Return the coefficients, with the intercept last, from an SVD of the weighted rows."""
    row_count, term_count = x.shape
    sqrt_weights = np.sqrt(forgetting ** np.arange(row_count)[::-1])[:, None]
    design, target = (
        np.c_[x, np.full(row_count, float(intercept))] * sqrt_weights,
        y.reshape(row_count, -1) * sqrt_weights,
    )
    if beta:
        design = np.r_[design, np.sqrt(forgetting**row_count / beta) * np.eye(term_count, term_count + 1)]
        target = np.r_[target, np.zeros((term_count, target.shape[1]))]
    return np.linalg.lstsq(design, target)[0].reshape(term_count + 1, *y.shape[1:])


def assert_exact(predictions, x, y, row_indices, **options):
    expected = [np.r_[x[k], 1] @ fit_batch(x[:k], y[:k], **options) for k in row_indices]
    assert_allclose(predictions[list(row_indices)], expected, rtol=1e-8, atol=1e-8)


@parametrize_update
@pytest.mark.parametrize("forgetting", [1.0, 0.99, 0.95])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("beta", [None, 0.5])
def test_each_prediction_matches_batch_fit_to_preceding_rows(update, forgetting, intercept, beta):
    options = {"forgetting": forgetting, "intercept": intercept, "beta": beta}
    x, y = generate_regression(300)
    x, y, model = x + 1, y - 3, RLS(**options)
    assert_exact(update(model, x, y), x, y, range(1 if beta else 5, 300), **options)
    assert_allclose([*model.coef_, model.intercept_], fit_batch(x, y, **options), atol=1e-11)


@pytest.mark.parametrize("seed", range(25))
def test_random_problems_match_batch_fit(seed):
    random = np.random.default_rng(seed)
    term_count, output_count, row_count = (
        random.choice([1, 2, 9, 45, 70]),
        random.integers(1, 4),
        random.integers(200, 2500),
    )
    options = {
        "forgetting": random.choice([1, 0.9999, 0.997]),
        "intercept": bool(random.integers(2)),
        "beta": random.choice([None, 1e-2, 1e3]),
    }
    x = random.standard_t(4, size=(row_count, term_count)) + random.normal(size=(row_count, 1))
    y = x @ random.normal(size=(term_count, output_count)) + random.normal(size=(row_count, output_count))
    row_indices = [*random.integers(term_count + 3, row_count, 6), row_count - 1]
    for update in (update_at_once, update_by_row, update_in_batches):
        model = RLS(**options)
        assert_exact(update(model, x, y), x, y, row_indices, **options)
        assert_allclose(np.c_[model.coef_, model.intercept_].T, fit_batch(x, y, **options), atol=1e-9)


@parametrize_update
def test_rls_with_prior_matches_algorithm_1_for_one_agent(update):
    x, y = generate_regression()
    theta, predictions = run_algorithm_1(x[:, None], y[:, None, None], [np.eye(1)], beta=100.0)
    model = RLS(beta=100.0)
    assert_allclose(update(model, x, y), predictions.ravel(), atol=1e-9)
    assert_allclose(model.coef_, theta.ravel(), atol=1e-10)


@parametrize_update
def test_underdetermined_fit_uses_leading_terms(update):
    x, y = generate_regression(100, 30)
    expected = [0.0] + [x[k, :k] @ np.linalg.solve(x[:k, :k], y[:k]) for k in range(1, 31)]
    assert_allclose(update(RLS(), x, y)[:31], expected, rtol=1e-6)


@parametrize_update
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("degeneracy", [None, "zero", "copy"])
def test_initial_rows_add_each_identifiable_term(update, intercept, degeneracy):
    random = np.random.default_rng(0)
    x, y = 3 + random.normal(size=(100, 9)), random.normal(size=(100, 2))
    if degeneracy:
        x[:20, 4] = 0 if degeneracy == "zero" else 0.3 * x[:20, 1] - 0.7 * x[:20, 2]
    design = np.c_[np.ones((100, int(intercept))), np.delete(x, [4] if degeneracy else [], axis=1)]
    expected = [design[k, :k] @ np.linalg.lstsq(design[:k, :k], y[:k])[0] for k in range(1, 20)]
    assert_allclose(update(RLS(intercept=intercept), x, y)[:20], [[0, 0], *expected], rtol=1e-8)


@pytest.mark.parametrize("intercept", [False, True])
def test_predict_agrees_with_update_and_with_the_coefficients(intercept):
    x, y = generate_regression(200)
    model = RLS(0.97, intercept)
    model.update(x[0], y[0])
    for k in range(1, 200):
        expected = model.predict(x[k])
        if k % 7 == 2:
            assert x[k] @ model.coef_ + model.intercept_ == pytest.approx(expected)
        assert model.update(x[k], y[k]) == pytest.approx(expected)


@parametrize_update
@pytest.mark.parametrize("forgetting", [1.0, 0.98])
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e5), (1e-100, 0), (1e100, 0)])
def test_fit_is_invariant_to_scale_and_offset(update, forgetting, scale, offset):
    x, y = generate_regression()
    baseline, transformed = RLS(forgetting, True), RLS(forgetting, True)
    scales = np.array([1, scale, 1, 1])
    expected = update(baseline, x, y)
    assert_allclose(update(transformed, x * scales + [0, offset, 0, 0], y), expected, rtol=1e-7, atol=1e-8)
    assert_allclose(transformed.coef_ * scales, baseline.coef_, rtol=1e-10)
    actual = update(RLS(forgetting, True), x, y * scale + offset)
    assert_allclose((actual[1:] - offset) / scale, expected[1:], rtol=1e-7, atol=1e-8)


@parametrize_update
@pytest.mark.parametrize("name", [name for name in nist.DATASET_NAMES if name != "Filip"])
def test_fit_matches_nist_certified_values(update, name):
    case = nist.load_dataset(name)
    model = RLS(intercept=case.intercept)
    update(model, case.x, case.y)
    actual = np.r_[model.intercept_, model.coef_] if case.intercept else model.coef_
    assert nist.count_correct_digits(actual, case.coefficients) >= (5 if name.startswith("Wampler") else 10)


@parametrize_update
def test_filip_reports_unidentified_terms(update):
    case, model = nist.load_dataset("Filip"), RLS(intercept=True)
    update(model, case.x, case.y)
    with pytest.warns(RuntimeWarning, match="can't identify x"):
        retained = model.coef_ != 0
    assert model.unidentified_ == [f"x{index}" for index in np.flatnonzero(~retained)]
    scaled = case.x[:, retained] / case.x[:, retained].std(axis=0)
    assert_allclose(model.predict(case.x), np.c_[scaled, np.ones(82)] @ fit_batch(scaled, case.y, 1, True), atol=1e-5)


@parametrize_update
def test_collinear_columns_are_reported_and_leave_predictions_exact(update):
    x, y = generate_regression()
    collinear_x = np.c_[x[:, :2], x[:, 0] - 0.3 * x[:, 1], np.full(400, 0.1), x[:, 2:], np.zeros(400)]
    model = RLS(intercept=True)
    assert_exact(update(model, collinear_x, y), x, y, range(5, 400, 3), intercept=True)
    assert model.unidentified_ == ["x2", "x3", "x6"]


@parametrize_update
@pytest.mark.parametrize("forgetting", [1.0, 0.99])
@pytest.mark.parametrize("degeneracy", ["zero", "copy"])
def test_column_is_identified_at_first_row_that_excites_it(update, forgetting, degeneracy):
    x, _ = generate_regression(600)
    x[:267, 2] = 0 if degeneracy == "zero" else x[:267, 1]
    y = x.sum(axis=1) + generate_regression(600, 1, seed=1)[1]
    predictions = update(RLS(forgetting), x, y)
    assert_exact(predictions, x, y, [*range(5, 267, 9), *range(268, 400)], forgetting=forgetting)


@parametrize_update
def test_high_leverage_row_leaves_predictions_exact(update):
    x, y = generate_regression()
    x[200, 1], y[200] = 1e7, 2e7
    assert_exact(update(RLS(intercept=True), x, y), x, y, range(150, 400), intercept=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("level", "jitter"), [(0, 0), (1, 0), (0, 1e-9), (1, 1e-6), (1, 1e-3)])
def test_constant_input_retains_its_coefficient(intercept, level, jitter):
    x, y = generate_regression(51_000, 3)
    idle = slice(500, 50_500)
    y -= 2 * x[:, 1]
    x[idle, 1] = level + jitter * x[idle, 1]
    y += 2 * x[:, 1]
    model = RLS(0.98, intercept)
    idle_predictions = model.update(x[: idle.stop], y[: idle.stop])
    # A jitter of 1e-3 excites the term: the estimate's standard deviation is 0.25, or 10 without anti-windup.
    assert model.coef_[1] == pytest.approx(2, abs=0.15 if jitter <= 1e-6 else 0.75)
    predictions = np.r_[idle_predictions, model.update(x[idle.stop :], y[idle.stop :])]
    assert abs(predictions - y)[50:].max() < 0.6  # Six noise standard deviations.
    if jitter == 1e-6:
        assert_allclose(update_by_row(RLS(0.98, intercept), x, y), predictions, atol=1e-8)
        assert_allclose(RLS(0.98, intercept).fit(x, y).coef_, model.coef_, atol=1e-10)


def test_constant_inputs_keep_prediction_errors_bounded():
    x, y = generate_regression(51_000, 3)
    y[500:50_500] += (1 - x[500:50_500]) @ [1, 2, 3]
    x[500:50_500] = 1
    assert abs(RLS(0.98).update(x, y) - y)[50:].max() < 0.6


def test_change_is_tracked_while_another_input_is_constant():
    x, _ = generate_regression(6000, 2)
    x[500:, 1] = 0
    model = RLS(0.98).fit(x, np.where(np.arange(6000) < 5000, 1, -1) * x[:, 0] + 2 * x[:, 1])
    assert_allclose(model.coef_, [-1, 2], atol=0.05)


@pytest.mark.filterwarnings("error")
@parametrize_update
@pytest.mark.parametrize("forgetting", [1.0, 0.98])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e200])
def test_missing_value_skips_only_its_row(update, forgetting, invalid_value):
    x, y = generate_regression(800)
    missing_x_rows, missing_y_rows = [0, 3, 150, 151, *range(400, 550), 799], [2, 90, 300]
    retained = np.setdiff1d(np.arange(800), missing_x_rows + missing_y_rows)
    x[missing_x_rows, 1], y[missing_y_rows] = invalid_value, invalid_value
    model, reference_model = RLS(forgetting, True), RLS(forgetting, True)
    predictions = update(model, x, y)
    assert_allclose(predictions[retained], reference_model.update(x[retained], y[retained]), atol=1e-8)
    assert_allclose(model.coef_, reference_model.coef_, rtol=1e-12)
    assert_allclose(RLS(forgetting, True).fit(x, y).coef_, reference_model.coef_, rtol=1e-12)
    assert model.n_samples_seen_ == len(retained)
    assert np.isnan(predictions[missing_x_rows]).all()
    for k in missing_y_rows[1:]:
        earlier_rows = retained[retained < k]
        assert predictions[k] == pytest.approx(
            np.r_[x[k], 1] @ fit_batch(x[earlier_rows], y[earlier_rows], forgetting, True)
        )


def test_result_shapes_match_y():
    x, y = generate_regression(10, 3)
    single_output = RLS().fit(x, y)
    assert (single_output.coef_.shape, single_output.predict(x).shape, single_output.update(x[:0], y[:0]).shape) == (
        (3,),
        (10,),
        (0,),
    )
    assert {
        type(single_output.intercept_),
        type(single_output.predict(x[0])),
        type(single_output.update([1, 2, 3], 14)),
    } == {float}
    assert RLS().fit(x, y[:, None]).coef_.shape == (1, 3)
    multi_output = RLS()
    assert (
        multi_output.update(x[0], [1.0, 2.0]).shape
        == multi_output.predict(x[0]).shape
        == multi_output.intercept_.shape
        == (2,)
    )
    assert (multi_output.coef_.shape, multi_output.predict(x).shape) == ((2, 3), (10, 2))
    scalar = RLS()
    assert [scalar.update(2, 6), scalar.update(1, 3), scalar.predict(4)] == pytest.approx([0, 3, 12])


@parametrize_update
def test_input_arrays_are_neither_modified_nor_retained(update):
    x, y = generate_regression()
    for layout in (np.array(x), np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2], x.astype(">f8")):
        model = RLS(intercept=True)
        update(model, layout, y)
        assert_array_equal(layout, x)
        layout[:] = model.coef_[:] = 0
        assert_allclose(model.coef_, fit_batch(x, y, intercept=True)[:-1])


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
def test_copied_model_continues_identically(duplicate):
    x, y = generate_regression(2000)
    x[100:, 0] = 0
    model = RLS(0.98, True, 10.0)
    update_by_row(model, x[:1000], y[:1000])
    copied_model = duplicate(model)
    assert_array_equal(update_by_row(copied_model, x[1000:], y[1000:]), update_by_row(model, x[1000:], y[1000:]))
    assert len(pickle.dumps(copied_model)) < 3000


def test_rls_is_compatible_with_scikit_learn():
    from sklearn.base import clone, is_regressor
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = generate_regression(noise=3)
    pipeline, reference_pipeline = (
        make_pipeline(StandardScaler(), regressor).fit(x, y) for regressor in (RLS(1, True), LinearRegression())
    )
    assert_allclose(pipeline.predict(x), reference_pipeline.predict(x))
    assert pipeline.score(x, y) == pytest.approx(reference_pipeline.score(x, y))
    with pytest.raises(InputError, match="no row can be scored"):
        pipeline.score(x, y * np.nan)
    assert is_regressor(pipeline) and not hasattr(clone(pipeline[-1]), "coef_")
    assert repr(clone(RLS(beta=2.0))) == "RLS(beta=2.0)"
    y[:100] *= -1
    search = GridSearchCV(RLS(), {"forgetting": [1.0, 0.95]}, cv=TimeSeriesSplit(3)).fit(x, y)
    assert search.best_params_ == {"forgetting": 0.95}


def test_fit_resets_and_partial_fit_continues():
    x, y = generate_regression()
    model = RLS().fit(x[:, :2], -y).fit(x[:100], y[:100]).partial_fit(x[100:], y[100:])
    assert_allclose(model.coef_, fit_batch(x, y)[:-1])
