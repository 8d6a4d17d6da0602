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
from sklearn import config_context
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, networks
from pyro_rfvi.estimators import RFVIClassifier, RFVIRegressor, encoding
from pyro_rfvi.likelihoods.categorical import RareClassWarning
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


@pytest.fixture
def calls(monkeypatch):
    """The data and the options of each call of `fit_ensemble`."""
    calls = []

    def recorded(network, data, **options):
        calls.append({"x": data[0], "y": data[1], **options})
        return rfvi.fit_ensemble(network, data, **options)

    monkeypatch.setattr("pyro_rfvi.estimators.plans.fit_ensemble", recorded)
    return calls


@pytest.mark.parametrize("ordered", [False, True])
def test_weights_and_groups_are_routed_to_training_with_their_rows(ordered, calls):
    y = np.arange(60.0)
    x, weights, groups = np.sin(y)[:, None], y % 4 / 2, (y // 6).astype(str)
    with config_context(enable_metadata_routing=True):
        model = RFVIRegressor(**QUICK, ordered=ordered).set_fit_request(sample_weight=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, model.set_score_request(sample_weight=True))
        GridSearchCV(pipeline, {}, cv=GroupKFold(2)).fit(x, y, sample_weight=weights, groups=groups)
    assert len(calls) == 3 and sorted(calls[-1]["y"].tolist()) == y[weights > 0].tolist()
    for call in calls:
        rows = call["y"].long().numpy()
        assert (call["sample_weight"] == weights[rows]).all() and (np.diff(rows) > 0).all() == ordered
        assert (pd.factorize(call["groups"])[0] == pd.factorize(groups[rows])[0]).all() and call["ordered"] == ordered


@pytest.mark.parametrize("scale", [1, 0.1, 1000])
def test_weights_set_the_probabilities(scale):
    x, y = np.random.default_rng(0).normal(size=(400, 1)), np.arange(400) % 2
    model = RFVIClassifier(**QUICK | {"epochs": 20}).fit(x, y, scale * (1 + 3 * y))
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.05)


def test_weights_make_no_category_of_a_name_and_rows_of_weight_0_are_not_read():
    x, y = table(40)
    model = RFVIRegressor(**QUICK).fit(x.assign(time=x["time"].mask(x.index == 0, np.inf)), y, x.index % 4)
    assert model.columns_[-1]["categories"] == []


def test_a_small_table_of_categories_keeps_its_repeats(calls):
    x = pd.DataFrame({"colour": ["red", "green", "blue"] * 40})
    model = RFVIClassifier(**QUICK | {"epochs": 30}).fit(x, x["colour"] == "red")
    assert len(calls[0]["x"]) == 120 and model.predict_proba(x[:3])[:, 1] == pytest.approx([1, 0, 0], abs=0.15)


@pytest.mark.parametrize("names", [100, 200])
def test_copies_do_not_narrow_the_intervals_whatever_their_names(names):
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(1100, 4)), columns=list("abcd"))
    y, twice = x["a"] + random.normal(size=1100), np.tile(np.arange(100), 2)
    copies = x.iloc[twice].assign(name=[f"row {row % names}" for row in range(200)])
    model = RFVIRegressor(hidden=(32, 32), epochs=100, random_state=0).fit(copies, y[twice])
    assert model.encode(copies).shape == (200, 4)
    assert 0.9 < y[100:].between(*model.predict_interval(x[100:].assign(name="new"), 0.95)).mean() < 0.995


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1] * 39}, "each of the 40 rows, got 39"),
        ({"sample_weight": [1, 1, -1] + [1] * 37}, "got -1 in row 2"),
        ({"sample_weight": pd.Series([1, None] * 20, dtype="int64[pyarrow]")}, "got (nan|<NA>) in row 1"),
        ({"sample_weight": ["heavy"] * 40}, "got 'heavy' in row 0"),
        ({"sample_weight": [0.5] * 9 + [0] * 31}, "Got 9 sample"),
        ({"groups": "name"}, "a value for each row"),
        ({"groups": pd.Series(["a", "b", "c", None] * 10, dtype="string")}, "no id in row 3"),
        ({"groups": [("a", 1)] * 40}, "one group"),
    ],
)
def test_bad_weights_and_groups_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RFVIRegressor(**QUICK).fit(*table(40), **options)


@pytest.mark.parametrize("size", [10, 400])
def test_one_epoch_is_enough_to_run(size):
    x, y = table(size)
    assert np.isfinite(RFVIRegressor(**QUICK | {"epochs": 1}).fit(x, y).predict(x)).all()


def test_the_training_batch_size_does_not_divide_predictions(fitted):
    x = fitted.encode(table(3000)[0])
    assert [len(list(model.batches(x).unlabelled())) for model in (fitted.model_, *fitted.model_.members)] == [1] * 3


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
    with pytest.warns(RareClassWarning, match=r"\['b'\] have one example") as caught:
        model = RFVIClassifier(**QUICK | {"members": 5}).fit(x, ["a"] * 29 + ["b"])
    assert len(caught) == 1 and model.predict_proba(x)[:, 0].mean() > 0.7


@settings(max_examples=8)
@given(arrays(np.int64, 12, elements=st.integers(-50, 50), unique=True))
def test_a_column_gives_the_same_inputs_however_it_is_held(steps):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(steps, "D")
    expected = (steps - np.median(steps)) / steps.std()
    for cells in (steps, steps + 2**50, steps * 1e-200, steps.astype(str), dates, dates.astype(str), dates - dates[0]):
        values = pd.Series(cells)
        np.testing.assert_allclose(encoding.encode(values, encoding.learn(values))[:, 0], expected, atol=1e-9)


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
    column = encoding.learn(plain)
    expected = encoding.encode(plain, column)
    assert expected.shape[1] >= 2 or name == "nothing"
    for values in (in_arrow(plain), plain.convert_dtypes(), plain.convert_dtypes(dtype_backend="pyarrow")):
        assert encoding.learn(values) == column
        np.testing.assert_array_equal(encoding.encode(values, column), expected)


@pytest.mark.parametrize("dtype", [bool, int, str, "category"])
def test_arrow_and_nullable_data_give_the_same_model(dtype):
    x, y = table(40)
    x = x.assign(**{f"as {name}": values.take(x.index % 6).array for name, values in HELD_BY_NUMPY.items()})
    data = [
        x,
        (y > 2).astype(dtype),
        pd.Series(np.arange(40) % 3 / 2),
        pd.Series(list("abcdefgh") * 5, dtype="category"),
    ]
    forms = [
        data,
        [x.apply(in_arrow), *map(in_arrow, data[1:])],
        [pa.table(x), *(pa.chunked_array([pa.array(values)]) for values in data[1:])],
        [values.convert_dtypes() for values in data],
    ]
    plain, *others = (RFVIClassifier(**QUICK | {"epochs": 2}).fit(*form[:3], groups=form[3]) for form in forms)
    for model, (held, *_) in zip(others, forms[1:], strict=True):
        assert model.classes_.tolist() == plain.classes_.tolist()
        np.testing.assert_array_equal(model.predict_proba(held), plain.predict_proba(x))


def test_categories_match_whether_they_are_read_as_text_or_as_numbers():
    column = encoding.learn(pd.Series(["1", "1", "a", "a", "b", "b"]))
    assert encoding.encode(pd.Series([1.0, np.nan]), column).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert len(encoding.learn(pd.Series([f"id{row // 2}" for row in range(2000)]))["categories"]) == 256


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
