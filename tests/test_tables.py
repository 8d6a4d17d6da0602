"""The scikit-learn estimators, and the parts of their default."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, networks
from pyro_rfvi.estimators import RFVIClassifier, RFVIRegressor, columns
from pyro_rfvi.networks.ramps import Ramps

QUICK = {"members": 2, "hidden": (8,), "epochs": 8, "random_state": 0}


def table(size=120):
    random = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "size": random.normal(size=size),
            "colour": random.choice(["red", "green", None], size),
            "time": 1_700_000_000 + random.integers(0, 60, size),
            "constant": 7,
            "name": [f"row {row}" for row in range(size)],
        }
    )
    y = x["size"] + 2 * (x["colour"] == "red") + (x["time"] - 1_700_000_000) / 20 + 0.1 * random.normal(size=size)
    x.loc[::20, "size"] = np.nan
    return x, y


@pytest.fixture(scope="module")
def fitted():
    return RFVIRegressor(**QUICK | {"epochs": 60}).fit(*table())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [RFVIClassifier, RFVIRegressor])
def test_scikit_learns_checks(kind):
    check_estimator(kind(**QUICK | {"members": 1}))


def test_in_a_pipeline_and_a_grid_search():
    x = np.random.default_rng(0).normal(size=(80, 2))
    pipeline = make_pipeline(StandardScaler(), RFVIClassifier(**QUICK))
    search = GridSearchCV(pipeline, {"rfviclassifier__epochs": [3, 25]}, cv=2, scoring="neg_log_loss")
    assert search.fit(x, np.where(x[:, 0] > 0, 5, -1)).best_params_ == {"rfviclassifier__epochs": 25}
    assert search.predict([[2, 0], [-2, 0]]).tolist() == [5, -1]


def test_a_messy_table_is_learned(fitted):
    x, y = table()
    assert fitted.encode(x).shape == (120, 6)  # size and its flag, three colours, and time
    assert fitted.score(x, y) > 0.9
    mean, std = fitted.predict(x, return_std=True)
    low, high = fitted.predict_interval(x, 0.9)
    assert ((low < mean) & (mean < high) & (std > 0)).all()


def test_columns_are_matched_by_name(fitted):
    x = table()[0]
    assert (fitted.predict(x.iloc[:, ::-1].assign(extra="a")) == fitted.predict(x)).all()
    assert (fitted.encode(x.assign(colour="blue"))[:, 2:5] == 0).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['time'\]"):
        fitted.predict(x.drop(columns="time"))


@pytest.mark.parametrize("names", [[0, 1], [2019, 2020], ["a", 1]])
def test_columns_whose_names_are_numbers_are_matched_too(names):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=names)
    model = RFVIRegressor(**QUICK).fit(x, x.iloc[:, 0])
    assert (model.encode(x.iloc[:, ::-1]) == model.encode(x)).all()


def test_saving_keeps_every_answer(fitted, tmp_path):
    x, y = table()
    classifier = RFVIClassifier(**QUICK).fit(x, np.where(y > 2, "high", "low"))
    for model in (fitted, classifier):
        rfvi.save(model, tmp_path / "model")
        loaded = rfvi.load(tmp_path / "model")
        assert loaded.get_params() == model.get_params()
        assert (loaded.predict(x) == model.predict(x)).all()
        before, after = model.predict_distribution(x), loaded.predict_distribution(x)
        assert torch.equal(before.novelty, after.novelty)
        assert torch.equal(before.aleatoric, after.aleatoric)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1), (0, 1e9), (0, 1e-9), (0, 1e60)])
def test_the_targets_units_change_nothing(shift, unit):
    x, y = table(40)
    plain, scaled = (RFVIRegressor(**QUICK).fit(x, t).predict(x, return_std=True) for t in (y, shift + unit * y))
    np.testing.assert_allclose(((scaled[0] - shift) / unit, scaled[1] / unit), plain, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y * 0), "Every target is 0"),
        (lambda x, y: (x, y.mask(y.index == 3)), "missing in 1 rows, the first at 3"),
        (lambda x, y: (x, y.mask(y.index == 3, np.inf)), "finite numbers"),
        (lambda x, y: (x, y.mask(y.index == 3, 1e9)), "drop the outliers"),
        (lambda x, y: (x, x["name"]), "use RFVIClassifier"),
        (lambda x, y: (x, y[1:]), "inconsistent numbers of samples"),
        (lambda x, y: (x[:9], y[:9]), "at least 10 rows"),
        (lambda x, y: (x[:0], y[:0]), "at least one row"),
        (lambda x, y: (x[["constant", "name"]], y), "nothing to learn from"),
        (lambda x, y: (x[["size", "size"]], y), "several columns named 'size'"),
        (lambda x, y: (x.assign(size=np.inf), y), "'size' has infinity in row 0"),
        (lambda x, y: (x.assign(size=y.astype(object).mask(y.index > 20, "?")), y), "row 21 has '[?]'"),
        (lambda x, y: (x.assign(size=[f"{row},5" for row in y.index]), y), "holds numbers, but row 0 has '0,5'"),
    ],
)
def test_bad_input_is_refused_by_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        RFVIRegressor(**QUICK).fit(*change(*table()))


def test_too_few_labels():
    x = table(30)[0]
    with pytest.raises(ValueError, match="one class, 'a'"):
        RFVIClassifier(**QUICK).fit(x, ["a"] * 30)
    with pytest.warns(UserWarning, match=r"labels \['b'\] have one row"):
        model = RFVIClassifier(**QUICK | {"members": 5}).fit(x, ["a"] * 29 + ["b"])
    assert model.predict_proba(x)[:, 0].mean() > 0.7


@settings(max_examples=8)
@given(arrays(np.int64, 12, elements=st.integers(-50, 50), unique=True))
def test_a_column_gives_the_same_inputs_however_it_is_held(steps):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(steps, "D")
    expected = (steps - np.median(steps)) / steps.std()
    for cells in (steps, steps + 2**50, steps * 1e-200, steps.astype(str), dates, dates.astype(str), dates - dates[0]):
        values = pd.Series(cells)
        np.testing.assert_allclose(columns.encode(values, columns.learn(values))[:, 0], expected, atol=1e-9)


DAYS = pd.to_datetime(["2024-01-01", None, "2024-03-01", "2024-01-01", "2024-05-09", None])
HELD_BY_NUMPY = {
    "text": pd.Series(["a", None, "b", "a", "b", None], dtype=object),
    "written numbers": pd.Series(["1.5", None, "2", "7", "2", ""], dtype=object),
    "floats": pd.Series([1.5, None, 2, 7, 2, None]),
    "whole numbers": pd.Series([1, None, 2, 7, 2, None]),
    "booleans": pd.Series([True, None, False, True, True, None]),
    "times": pd.Series(DAYS),
    "zoned times": pd.Series(DAYS.tz_localize("Asia/Tokyo")),
    "dates": pd.Series(DAYS.date),
    "durations": pd.Series(DAYS - DAYS[0]),
    "decimals": pd.Series([Decimal("1.5"), None, Decimal(2), Decimal(7), Decimal(2), None]),
    "categories": pd.Series(["a", None, "b", "a", "b", None], dtype="category"),
    "numbered categories": pd.Series([1, None, 7, 1, 7, 3], dtype="category"),
    "nothing": pd.Series([None] * 6),
}


def in_arrow(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values)), values.index, name=values.name)


@pytest.mark.parametrize("name", HELD_BY_NUMPY)
def test_arrow_and_nullable_columns_give_the_same_inputs(name):
    plain = HELD_BY_NUMPY[name].set_axis(list("uvwxyz"))
    column = columns.learn(plain)
    expected = columns.encode(plain, column)
    assert expected.shape[1] >= 2 or name == "nothing"
    for values in (in_arrow(plain), plain.convert_dtypes(), plain.convert_dtypes(dtype_backend="pyarrow")):
        assert columns.learn(values) == column
        np.testing.assert_array_equal(columns.encode(values, column), expected)


def test_categories_match_whether_they_are_read_as_text_or_as_numbers():
    column = columns.learn(pd.Series(["1", "1", "a", "a", "b", "b"]))
    assert columns.encode(pd.Series([1.0, np.nan]), column).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert len(columns.learn(pd.Series([f"id{row // 2}" for row in range(2000)]))["categories"]) == 256


@given(arrays(np.float64, (17, 2), elements=st.integers(-9, 9)))
def test_ramps_interpolate_between_quantiles(x):
    new, expected = np.linspace(-12, 12, 50)[:, None].repeat(2, 1), []
    for values in x.T:
        edges = np.unique(np.sort(values)[::4])
        for ends in zip(edges, edges[1:], strict=False) if len(edges) > 2 else ():  # noqa: RUF007
            expected.append(np.interp(new[:, 0], ends, (0, 1)) - np.interp(values, ends, (0, 1)).mean())
    ramps = Ramps.fit(torch.tensor(x), bins=4).eval()
    np.testing.assert_allclose(ramps(torch.tensor(new)), np.column_stack([new, *expected]), atol=1e-12)


def test_one_column_with_several_values_is_redrawn():
    x = torch.tensor([[0.0, 10, 0], [1, 11, 1], [2, 14, 1]])
    drawn = contexts.Redrawn(size=3000).new_inputs(x)
    changed = drawn != x.repeat(1000, 1)
    assert (changed.sum(1) == 1).all() and not changed[:, 2].any()
    assert stats.kstest(drawn[changed[:, 1], 1], stats.uniform(8, 8).cdf).pvalue > 0.01


def test_the_noise_keeps_within_its_bounds():
    likelihood = likelihoods.StudentT(noise="input", df=5, min_noise=0.4, max_noise=9)
    f = torch.tensor([[3.0, -30], [3, 0], [3, 30]])
    expected = stats.t.logpdf(0, 5, scale=[0.4, 1.4, 9])
    np.testing.assert_allclose(likelihood.distribution(f).log_prob(torch.tensor(3.0)), expected, atol=1e-4)
    with pytest.raises(ValueError, match="min_noise < max_noise"):
        likelihoods.Gaussian(noise=1.0, min_noise=0.4)


def test_auto_widens_in_a_gap_and_beyond_the_data():
    x = torch.cat([torch.rand(60, 1) - 2, torch.rand(60, 1) + 1])
    y = x[:, 0].sin() + 0.1 * torch.randn(120)
    bnn = rfvi.fit(networks.mlp(1, 1, (32, 32), nn.GELU), (x, y), epochs=100, seed=0, progress=False)
    inside, gap, beyond = bnn.predict(torch.tensor([[1.5], [0.0], [3.5]])).std
    assert inside < 0.2 and min(gap, beyond) > 2 * inside
