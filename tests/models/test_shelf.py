import numpy as np
import pytest
import xarray as xr
from safetensors.numpy import load_file

from fasthp import InputError, fit_field, load_field
from fasthp.fitting import plan
from fasthp.models import file
from fasthp.models.shelf import ShelvedModel

LAT, LON = np.linspace(90, -90, 10), np.arange(0, 360, 20.0)
WAVES = np.cos(np.radians(LAT))[:, None] * np.sin(np.radians(LON) + np.arange(5)[:, None, None] / 5)
SERIES = xr.DataArray(WAVES.astype("f4"), {"time": np.arange(5), "lat": LAT, "lon": LON}, ("time", "lat", "lon"), "a")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_series_on_disk_is_the_series_in_memory(precision, tmp_path, monkeypatch):
    settings = {"device": "cpu", "deterministic": True, "precision": precision}
    held = fit_field(SERIES, **settings)
    held.save(tmp_path / "held")
    device_bytes = plan._device_bytes
    monkeypatch.setattr(plan, "_device_bytes", lambda *given: device_bytes(*given) if given[-1] else 2**60)
    shelved = fit_field(SERIES, **settings)
    shelved.save(tmp_path / "shelved")
    assert shelved.summary.streamed and (tmp_path / "shelved").read_bytes() == (tmp_path / "held").read_bytes()
    assert len(load_file(tmp_path / "shelved")["motion"]) == 4

    monkeypatch.setattr(file, "LARGE_SERIES", 0)
    loaded = load_field(tmp_path / "shelved")
    assert isinstance(loaded.model, ShelvedModel)
    loaded.batch_size = 256
    lon, time = np.random.default_rng(0).random((2, 600)) * [[360], [4]]
    np.testing.assert_array_equal(loaded.sample(lon=lon, lat=20, time=time), held.sample(lon=lon, lat=20, time=time))
    (tmp_path / "shelved").write_bytes(b"")
    with pytest.raises(InputError, match="cut short"):
        loaded.render()
