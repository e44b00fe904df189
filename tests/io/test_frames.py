import healpy as hp
import numpy as np
import pandas as pd
import pytest

from fasthp import InputError, compress_map, fit_field, load_field
from fasthp.__main__ import main

LON, LAT = np.array([10.0, 266.4, 123.0]), np.array([-60.0, -28.9, 89.0])


@pytest.fixture(params="GC")
def coord(request, tmp_path, monkeypatch):
    """The map's three columns are the unit vector in its own frame."""
    monkeypatch.chdir(tmp_path)
    hp.write_map(
        "sky.fits",
        np.array(hp.pix2vec(16, np.arange(3072))),
        coord=request.param,
        column_names=list("XYZ"),
        dtype=np.float64,
    )
    fit_field("sky.fits", field="all", device="cpu").save("model")
    return request.param


def rotated(start, end):
    return hp.Rotator(coord=[start, end])(hp.ang2vec(LON, LAT, lonlat=True).T)


def test_positions_in_each_frame_agree_with_healpy(coord, capsys):
    for frame, letter, header in (
        ("icrs", "C", "RAJ2000,Dec (deg)"),
        ("galactic", "G", "GLON,GLAT"),
        ("ecliptic", "E", "elon,elat"),
    ):
        found = load_field("model").sample(lon=LON, lat=LAT, frame=frame)
        np.testing.assert_allclose(found, rotated(letter, coord), atol=2e-3)
        np.savetxt("in.csv", np.c_[LON, LAT], delimiter=",", header=header, comments="")
        main(["query", "model", "--points", "in.csv", "-o", "out.csv", "--overwrite"])
        np.testing.assert_allclose(pd.read_csv("out.csv")[list("XYZ")].T, found, rtol=1e-6)
        assert f"taken as {frame.replace('icrs', 'equatorial')}" in capsys.readouterr().out.lower()


def test_stated_units_are_used_and_what_cannot_be_placed_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    field = fit_field(np.arange(12.0), nest=True, device="cpu")
    with pytest.raises(InputError, match="states no frame"):
        field.sample(lon=0, lat=0, frame="icrs")
    field.save("model")
    (tmp_path / "in.csv").write_text("RA (h),dec\n3,4\n")
    with pytest.raises(SystemExit):
        main(["query", "model", "--points", "in.csv", "-o", "out.csv"])
    assert "not in degrees" in capsys.readouterr().err
    for header, row in ("lon (rad),lat [radians]", f"{-np.pi / 4},{np.pi / 6}"), ("Longitude (W),lat (°S)", "45,-30"):
        (tmp_path / "in.csv").write_text(f"{header}\n{row}\n")
        main(["query", "model", "--points", "in.csv", "-o", "out.csv", "--overwrite"])
        assert pd.read_csv("out.csv").MAP[0] == pytest.approx(field.sample(lon=-45, lat=30))
    compress_map(np.arange(12.0), "sky.fhz", nest=True, effort=1)
    for read in load_field, fit_field:
        with pytest.raises(InputError, match="decompress it first"):
            read("sky.fhz")
