import gzip
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io.fits import hdus as fits_hdus
from fasthp.io.inputs import describe, open_map
from fasthp.io.source import Axis, Column, HeldMap, MapInfo, along_axes, read_whole, require_values
from fasthp.io.writers import write_map
from fasthp.sphere.grids import TILE, Healpix
from tests.helpers import to_array

pytestmark = pytest.mark.filterwarnings("error")


def sky(nside, dtype="f4", seed=0):
    return (100 * np.random.default_rng(seed).standard_normal(12 * nside**2)).astype(dtype)


def table(columns, **cards):
    hdu = fits.BinTableHDU.from_columns(columns)
    hdu.header.update({key: value for key, value in cards.items() if value is not None})
    return hdu


def save(path, *hdus):
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    return path


def one_column(path, values, form="E", column=None, **cards):
    cards = {"PIXTYPE": "HEALPIX", "ORDERING": "NESTED", "NSIDE": 4} | cards
    return save(path, table([fits.Column("T", form, array=values, **(column or {}))], **cards))


def values_of(path, nest=True, **choices):
    return to_array(open_map(path, **choices), nest=nest)


@pytest.mark.parametrize("nest", [True, False])
@pytest.mark.parametrize(
    ("nside", "dtype", "suffix", "rows_of_1024"),
    [
        (1, "f4", ".fits", False),
        (2, "i2", ".fits", False),
        (16, "f8", ".fits.gz", True),
        (16, "i4", ".fits", True),
        (16, "i8", ".fits", False),
        (256, "f4", ".fits", True),
    ],
)
def test_reads_what_healpy_wrote(tmp_path, nest, nside, dtype, suffix, rows_of_1024):
    path, maps = tmp_path / f"map{suffix}", np.stack([sky(nside, dtype, seed) for seed in (0, 1)])
    hp.write_map(path, maps, nest=nest, dtype=[maps.dtype] * 2, fits_IDL=rows_of_1024)
    source = open_map(path, all_fields=True)
    assert (source.info.nside, source.info.nest, source.info.columns[0].dtype) == (nside, nest, maps.dtype.name)

    with ThreadPoolExecutor(3) as pool:
        stored = np.concatenate(list(pool.map(lambda block: source.read(*block), source.blocks())), axis=1)
    assert stored.dtype == ("f4" if dtype in ("f4", "i2") else "f8")
    stored = stored.reshape(2, -1)
    assert_array_equal(stored[:, : maps.shape[1]], hp.read_map(path, (0, 1), nest=True))
    assert np.isnan(stored[:, maps.shape[1] :]).all()
    assert_array_equal(to_array(source, nest=nest), maps)


@pytest.mark.parametrize("ordering", ["NESTED", "RING"])
@pytest.mark.parametrize("row", [1, 1000, 3072])
def test_small_buffers_padded_rows_and_wide_rows(tmp_path, monkeypatch, ordering, row):
    monkeypatch.setattr(fits_hdus, "SLAB_BYTES", 5000)
    monkeypatch.setattr(fits_hdus, "HELD_BYTES", 0)
    values = sky(16)
    rows = np.pad(values, (0, -len(values) % row)).reshape(-1, row)
    source = open_map(one_column(tmp_path / "map.fits", rows, f"{row}E", NSIDE=16, ORDERING=ordering))
    nested = values if ordering == "NESTED" else hp.reorder(values, r2n=True)
    with ThreadPoolExecutor(1) as pool:  # a thread keeps its buffer, so this small one must die with the test
        assert_array_equal(pool.submit(source.read, 3, 11).result().ravel(), nested[3 * TILE : 11 * TILE])


def test_ring_map_whose_nside_is_no_power_of_two(tmp_path):
    source = open_map(one_column(tmp_path / "map.fits", sky(6), NSIDE=6, ORDERING="RING"))
    assert_array_equal(to_array(source, nest=False)[0], sky(6))
    with pytest.raises(InputError, match="power of two"):
        to_array(source, nest=True)


@pytest.fixture
def planck(tmp_path):
    """Maps of two Nsides, with a beam table between them."""
    columns = [
        fits.Column("I_Stokes", "E", "K_CMB", array=sky(4)),
        fits.Column("LABEL", "3A", array=["abc"] * 192),
        fits.Column("TMASK", "B", array=np.arange(192) % 2),
        fits.Column("GOOD", "L", array=np.arange(192) % 3 == 0),
        fits.Column("HITS", "D", "odd unit**2", array=sky(4, "f8", 1)),
    ]
    first = table(columns, PIXTYPE="HEALPIX", ORDERING="nested ", NSIDE="4", NPIX=7, COORDSYS="GALACTIC")
    first.header.update(POLCCONV="COSMO", RELEASE="007")
    beam = table([fits.Column("BEAM", "E", array=np.ones(48))])
    second = table([fits.Column("I", "E", "uK", array=sky(2))], ORDERING="RING", NSIDE=2)
    path = save(tmp_path / "planck.fits", first, beam, second)
    path.write_bytes(path.read_bytes().replace(b"'HITS ", b"'N-obs"))  # astropy warns of such a name
    return path


def test_columns_by_name_or_index(planck):
    assert open_map(planck).info.columns == (Column("I_Stokes", "K_CMB", "float32"),)
    source = open_map(planck, fields=["n-OBS", 1, "2", "i_stokes"])
    assert source.info.columns[:2] == (Column("N-obs", "odd unit**2", "float64"), Column("TMASK", "", "uint8"))
    assert source.info.cards == {"COORDSYS": "GALACTIC", "POLCCONV": "COSMO", "RELEASE": "007"}
    expected = [sky(4, "f8", 1), np.arange(192) % 2, np.arange(192) % 3 == 0, sky(4)]
    assert_array_equal(to_array(source, nest=True), expected)
    assert_array_equal(values_of(planck, nest=False, hdu=3)[0], sky(2))


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"fields": ["Q"]}, r"no column 'Q'.*I_Stokes \(0\), TMASK \(1\)"),
        ({"fields": [4]}, "no column 4"),
        ({"fields": [-1]}, "no column -1"),
        ({"fields": [0, "I_STOKES"]}, "twice"),
        ({"hdu": 2}, "HDU 2 is not a HEALPix map.*1, 3"),
        ({"ordering": "ring"}, "states NESTED"),
        ({"multiorder_nside": 2}, "multi-order"),
    ],
)
def test_a_miss_says_what_exists(planck, choices, message):
    with pytest.raises(InputError, match=message):
        open_map(planck, **choices)


def test_describe_lists_every_map(planck):
    text = "\n".join(describe(planck))
    assert "HDU 1: Nside 4, NESTED, frame GALACTIC" in text
    assert "HDU 3: Nside 2, RING, frame not stated" in text
    assert "I_Stokes  float32  K_CMB" in text
    assert "BEAM" not in text


@pytest.mark.parametrize("stray", [b"\n", b"junk" * 1000, bytes(2880), b"\xff" * 2880])
def test_stray_bytes_at_the_end(planck, stray):
    planck.write_bytes(planck.read_bytes() + stray)
    assert_array_equal(values_of(planck)[0], sky(4))


def test_cards_that_break_the_standard(planck):
    damaged = planck.read_bytes().replace(b"'007     '", b"0 0 7 \xb5K  ").replace(b"NPIX    =", b"npix    =")
    planck.write_bytes(damaged)
    assert_array_equal(values_of(planck)[0], sky(4))


def test_ordering_is_asked_for_and_never_guessed(tmp_path):
    path = one_column(tmp_path / "map.fits", sky(4), ORDERING=None, NSIDE=None, PIXTYPE=None)
    with pytest.raises(InputError, match="--ordering"):
        open_map(path)
    assert "ordering not stated" in describe(path)[1]
    assert_array_equal(values_of(path, ordering="ring")[0], hp.reorder(sky(4), r2n=True))


def test_ordering_in_the_primary_header(tmp_path):
    path = one_column(tmp_path / "map.fits", sky(4), ORDERING=None)
    fits.setval(path, "ORDERING", value="RING")
    assert not open_map(path).info.nest


@pytest.mark.parametrize(
    ("form", "dtype", "missing", "column", "cards"),
    [
        ("E", "f4", [hp.UNSEEN, np.nan, np.inf, -np.inf], {}, {}),
        ("D", "f8", [hp.UNSEEN, float(np.float32(hp.UNSEEN))], {}, {}),
        ("E", "f4", [-999.9], {}, {"BAD_DATA": -999.9}),
        ("I", "i2", [-32768], {"null": -32768}, {"BAD_DATA": hp.UNSEEN}),
        ("J", "i4", [-9999, -(2**31)], {}, {"BAD_DATA": -9999}),
    ],
)
def test_missing_values(tmp_path, form, dtype, missing, column, cards):
    values = sky(4, dtype)
    values[: len(missing) + 1] = [*missing, 0]
    read = values_of(one_column(tmp_path / "map.fits", values, form, column, **cards))[0]
    assert np.isnan(read[: len(missing)]).all()
    assert_array_equal(read[len(missing) :], values[len(missing) :])


def test_extreme_values_are_kept(tmp_path):
    values = np.resize(np.array([1e-43, 1e11, -3e38, 3e38, -1.7e30], "f4"), 192)
    assert_array_equal(values_of(one_column(tmp_path / "map.fits", values))[0], values)


@pytest.mark.parametrize(("cards", "dtype"), [({"TZERO1": 32768}, "uint16"), ({"TZERO1": 3, "TSCAL1": 0.5}, "float64")])
def test_unsigned_and_scaled_integers(tmp_path, cards, dtype):
    path = one_column(tmp_path / "map.fits", sky(4, "i2"), "I")
    with fits.open(path, mode="update") as opened:
        opened[1].header.update(cards, TNULL1=int(sky(4, "i2")[0]))
    assert open_map(path).info.columns[0].dtype == dtype
    expected = sky(4, "i2").astype("f8") * cards.get("TSCAL1", 1) + cards["TZERO1"]
    assert_array_equal(values_of(path)[0], np.where(expected == expected[0], np.nan, expected))


def partial(path, pixels, index="PIXEL", **cards):
    columns = [fits.Column(index, "K", array=pixels), fits.Column("T", "E", array=np.arange(len(pixels)))]
    return save(path, table(columns, **{"ORDERING": "NESTED", "NSIDE": 32, "INDXSCHM": "EXPLICIT"} | cards))


@pytest.mark.parametrize(("ordering", "index"), [("NESTED", "PIXEL"), ("RING", "PIX"), ("NESTED", "hpx")])
def test_partial_sky_in_any_row_order(tmp_path, ordering, index):
    path = partial(tmp_path / "map.fits", np.random.default_rng(0).permutation(12288)[:30], index, ORDERING=ordering)
    source, expected = open_map(path, all_fields=True), hp.read_map(path, nest=True)
    assert source.info.partial
    assert [column.name for column in source.info.columns] == ["T"]
    assert_array_equal(source.tiles, np.unique(np.flatnonzero(expected >= 0) // TILE))
    assert_array_equal(to_array(source, nest=True)[0], np.where(expected >= 0, expected, np.nan))


def peak_bytes_of_reading(path):
    tracemalloc.start()
    source = open_map(path)
    for block in source.blocks():
        source.read(*block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_memory_follows_the_pixels_present(tmp_path):
    path = partial(tmp_path / "map.fits", [5, 12 * 8192**2 - 1], NSIDE=8192, ORDERING="RING")
    assert peak_bytes_of_reading(path) < fits_hdus.SLAB_BYTES + 1e6


def test_nested_file_is_not_held_whole(tmp_path):
    path = one_column(tmp_path / "map.fits", np.zeros((12 * 1024, 1024), "f4"), "1024E", NSIDE=1024)
    assert peak_bytes_of_reading(path) < path.stat().st_size / 2


def test_only_the_chosen_column_of_ten_is_held(tmp_path):
    columns = [fits.Column(f"C{place}", "E", array=np.full(12 * 512**2, place, "f4")) for place in range(10)]
    path = save(tmp_path / "map.fits", table(columns, ORDERING="RING", NSIDE=512, COORDSYS="GALACTIC"))
    assert peak_bytes_of_reading(path) < path.stat().st_size / 3
    assert_array_equal(open_map(path, fields="c7").read(0, 9), 7)


@pytest.mark.parametrize(
    ("pixels", "message"), [([1, 1], "more than once"), ([-1], "no pixels"), ([12288], "Nside 32")]
)
def test_bad_pixel_index(tmp_path, pixels, message):
    with pytest.raises(InputError, match=message):
        open_map(partial(tmp_path / "map.fits", pixels))


def test_multiorder_map_is_read_flat(tmp_path):
    uniq = [*range(4 + 2, 4 + 12), *range(16, 16 + 4)]  # base pixel 0 is split in four, and 1 is absent
    values = [*range(2, 12), 1, 2, 6, np.inf]
    columns = [fits.Column("UNIQ", "K", array=uniq), fits.Column("P", "D", "sr-1", array=values)]
    path = save(tmp_path / "map.fits", table(columns, ORDERING="NUNIQ", INDXSCHM="EXPLICIT", MOCORDER=1))
    source = open_map(path)
    assert (source.info.nside, source.info.nest, source.info.partial, source.info.cards) == (2, True, False, {})
    assert "read flat at Nside 2" in source.notes[0]
    assert_array_equal(to_array(source, nest=True)[0], [1, 2, 6, *[np.nan] * 5, *np.repeat(range(2, 12), 4)])
    assert_array_equal(values_of(path, multiorder_nside=1)[0], [3, np.nan, *range(2, 12)])


@pytest.mark.parametrize("nside", [1, 2, 4, 8])
def test_multiorder_totals_keep_their_sum_and_classes_stay_whole(tmp_path, nside):
    # Base pixel 0 has three cells of order 1, and then four of order 2.
    uniq, areas = [*range(5, 16), 16, 17, 18, *range(76, 80)], [16] * 11 + [4] * 3 + [1] * 4
    counts, classes = np.arange(18) ** 2, [9] * 11 + [7, 7, 3] + [1, 1, 1, 7]
    totals = {"A": ("D", "pix-1"), "B": ("E", "count"), "NHITS": ("J", None), "PROB": ("D", None)}
    columns = [fits.Column(name, *form, array=counts) for name, form in totals.items()]
    columns += [fits.Column("COUNTS", "D", "count sr-1", array=counts), fits.Column("REGION", "I", array=classes)]
    columns += [fits.Column("OK", "L", array=np.equal(classes, 7)), fits.Column("UNIQ", "K", array=uniq)]
    path = save(tmp_path / "map.fits", table(columns, ORDERING="NUNIQ"))
    *sums, density, region, ok = values_of(path, all_fields=True, multiorder_nside=nside)
    assert_allclose(np.sum(sums, 1), counts.sum())
    assert_allclose(np.reshape(sums, (4, 12, -1))[:, 5], counts[4] / nside**2)
    assert_allclose(density.mean(), np.average(counts, weights=areas))
    expected = {1: [7], 2: [7, 7, 3, 1]}.get(nside) or np.repeat([7] * 8 + [3] * 4 + [1, 1, 1, 7], nside**2 // 16)
    assert_array_equal(region[: nside**2], expected)
    assert_array_equal(ok, region == 7)


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ({"NSIDE": 8}, "192 pixels but Nside 8 needs 768.*truncated"),
        ({"NSIDE": 2}, "NSIDE is wrong"),
        ({"NSIDE": 0}, "Nside 0 is impossible"),
        ({"NSIDE": 16384}, "Nside 16384 is impossible"),
        ({"NSIDE": "four"}, "not a whole number"),
        ({"INDXSCHM": "SPARSE"}, "SPARSE.*IMPLICIT or EXPLICIT"),
        ({"PIXTYPE": "HEALSPARSE"}, "HealSparse.*format='healpix'"),
        ({"ORDERING": "SPIRAL"}, "neither ring nor nested"),
    ],
)
def test_bad_headers(tmp_path, cards, message):
    with pytest.raises(InputError, match=message):
        open_map(one_column(tmp_path / "map.fits", sky(4), **cards))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "neither a FITS file nor"),
        (lambda path: path.write_text("lon,lat\n"), "neither a FITS file nor"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:3500]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "truncated"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())[:500]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"  192 /", b"-1440 /")), "damaged"),
        (lambda path: fits.writeto(path, np.ones((4, 4)), overwrite=True), "image"),
        (lambda path: table([fits.Column("L", "E", array=[1])]).writeto(path, overwrite=True), "no HEALPix map"),
        (lambda path: (path.unlink(), one_column(path, sky(3), NSIDE=3)), "power of two"),
        (lambda path: (path.unlink(), path.mkdir()), "not a Zarr store"),
    ],
)
def test_bad_files_get_one_line(tmp_path, damage, message):
    path = one_column(tmp_path / "map.fits", sky(4))
    damage(path)
    for use in (open_map, describe):
        with pytest.raises(InputError, match=rf"^{path}: [^\n]*{message}[^\n]*$"):
            use(path)


def test_all_pixels_missing(tmp_path):
    with pytest.raises(InputError, match="every pixel"):
        require_values(open_map(one_column(tmp_path / "map.fits", np.full(192, hp.UNSEEN))))


def test_nested_fits_needs_no_slow_import(planck):
    code = (
        f"import sys; from fasthp.io.inputs import open_map; open_map({str(planck)!r}, mask='TMASK').read(0, 1);"
        "assert not {'healpy', 'matplotlib', 'numba', 'torch', 'zarr'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_real_files(data_dir):
    paths = {path.name: path for path in (data_dir / "healpix").glob("*.fits*")}
    with pytest.raises(InputError, match="truncated"):
        open_map(paths.pop("planck_smica_R2.02_header_10rows.fits"))
    density = values_of(paths.pop("gw_bayestar.multiorder.fits"))[0]
    assert len(density) == hp.nside2npix(512)
    assert_allclose(density.mean() * 4 * np.pi, 1)
    for path in paths.values():
        source = open_map(path, all_fields=True)
        expected = np.atleast_2d(hp.read_map(path, field=None, nest=True))
        pixels, values = (
            np.concatenate(parts, axis=-1)
            for parts in zip(*(source.read_pixels(*block) for block in source.blocks()), strict=True)
        )
        assert_array_equal(values, np.where(expected[:, pixels] < -1e30, np.nan, expected[:, pixels]))
        assert np.isfinite(values).sum() == (expected > -1e30).sum()


def test_offsets_past_32_bits(tmp_path):
    npix, values = 12 * 8192**2, np.arange(TILE, dtype=">f4")
    header = fits.BinTableHDU.from_columns([fits.Column("T", "E")]).header
    header.update(NAXIS2=npix, NSIDE=8192, ORDERING="NESTED")
    with (tmp_path / "sparse.fits").open("wb") as file:  # 3.2 GB long, nearly all of it a hole
        file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode())
        file.seek(4 * (npix - TILE), 1)
        file.write(values.tobytes())
        file.write(bytes(-file.tell() % 2880))
    source = open_map(tmp_path / "sparse.fits")
    np.testing.assert_array_equal(source.read(len(source.tiles) - 1, len(source.tiles))[0, 0], values)


@pytest.mark.parametrize("cards", [{"COORD": "C"}, {"COORD": "C", "COORDSYS": "unknown"}, {"COORDSYS": "C"}])
def test_a_mask_in_another_frame_is_refused_whatever_its_card(tmp_path, cards):
    mask = one_column(tmp_path / "mask.fits", np.ones(192), **cards)
    with pytest.raises(InputError, match="the mask in equatorial"):
        open_map(one_column(tmp_path / "map.fits", sky(4), COORDSYS="G"), mask=mask)


def with_axes(partial=False):
    axes = Axis("level", (850.0, 1.2345678901234567e-05), "hPa", "log"), Axis("member", ("a", "b c"), spacing="none")
    bands = [Column("sky", "mK", places=(place, None), title=title) for place, title in enumerate(["K", "Ka"])]
    columns = (*along_axes(Column("t", "K"), axes, (0, 1)), Column("land", places=(None, None)), *bands)
    values = np.stack([sky(2, seed=seed) for seed in range(len(columns))])
    return HeldMap(MapInfo(Healpix(2), columns, partial, axes=axes), values), values


@pytest.mark.parametrize("partial", [False, True])
def test_axes_are_written_as_columns_and_read_back(tmp_path, partial):
    source, values = with_axes(partial)
    write_map(source, path := tmp_path / "map.fits")
    assert_array_equal(hp.read_map(path, None, nest=True), values)
    assert fits.getdata(path).names[partial:][1::4] == ["t_level_850_member_b_c", "K"]
    whole = open_map(path, all_fields=True).info
    assert (whole.axes, whole.columns) == (source.info.axes, source.info.columns) and "TVAR2" not in whole.cards
    assert "member: a, b c" in "\n".join(describe(path))
    for choices, rows, axes in [
        ({}, [0, 1, 2, 3], ["level", "member"]),
        ({"fields": ["sky", "t"], "select": {"level": "850"}}, [5, 0, 1], ["member"]),
        ({"fields": "Ka"}, [6], []),
    ]:
        chosen = open_map(path, **choices)
        assert_array_equal(read_whole(chosen), values[rows])
        assert [axis.name for axis in chosen.info.axes] == axes
    with pytest.raises(InputError, match="no value 7; its values are 850, "):
        open_map(path, select={"level": 7})


def test_axes_that_no_longer_fit_the_table_are_passed_over(tmp_path):
    write_map(with_axes()[0], path := tmp_path / "map.fits")
    fits.delval(path, "TAX2_3", ext=1)
    info = open_map(path, all_fields=True).info
    assert not info.axes and [column.name for column in info.columns] == fits.getdata(path).names


def test_too_many_columns_for_a_table_are_refused(tmp_path):
    axis = Axis("level", tuple(map(float, range(999))))
    info = MapInfo(Healpix(1), tuple(along_axes(Column("t"), [axis], [0])), axes=(axis,))
    with pytest.raises(InputError, match="at most 998 columns, not 999"):
        write_map(HeldMap(info, np.zeros((999, 12), "f4")), tmp_path / "map.fits")
    assert not list(tmp_path.iterdir())
