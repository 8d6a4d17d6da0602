import pytest

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods
from tests.toys import small_bnn


def test_a_setting_that_config_leaves_out_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(likelihoods.StudentT, "config", likelihoods.Gaussian.config)
    with pytest.raises(TypeError, match="would lose the StudentT's 'df'"):
        rfvi.save(small_bnn(likelihoods.StudentT(df=9)), tmp_path / "model")
