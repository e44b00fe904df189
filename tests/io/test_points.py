import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io import points as point_table
from fasthp.io.inputs import describe, open_map
from fasthp.io.points import read_points, write_points
from fasthp.io.source import read_whole


def save(folder, content):
    (folder / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "in.csv"


@pytest.mark.parametrize(
    "content",
    [
        "lon,lat,t\n10.5,-20.25,1234.5\n,5,\n",
        "\ufeffLon;LAT;t\r\n10,5;-20,25;1.234,5\r\n;5;\r\n;;\r\n",
        "Stations, 2024\n\nsep=;\nname;Longitude (deg);latitude [°N];t\nA;10,5;\u221220,25;1234,5\n\nB;;5",
        't\tlat\tlng\r"1,234.5"\t-20.25°\t+10.5\r#N/A\t5\tNA\r',
        'lon, lat, t, note\n"10,5", "-20,25", "1 234,5", "a, b"\n, 5, , x,,\n'.replace("1 2", "1\u202f2"),
        "# lon,lat,t,caf\xe9\n10.5,-20.25,1.2345E+3,\xe9\n,5,,\n".encode("cp1252"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    table = read_points(save(tmp_path, content))
    assert_array_equal([table.lon, table.lat], [[10.5, np.nan], [-20.25, 5]])
    assert table.time is None
    source = open_map(tmp_path / "in.csv")
    assert_allclose(np.degrees([source.info.grid.phi, source.info.grid.theta]), [[10.5], [110.25]])
    assert read_whole(source).tolist() == [[1234.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n", "no header row names"),
        ("lon,lat\n1,2\n".encode("utf-16"), "UTF-8"),
        ("lon,lat,longitude\n1,2,3\n", "both 'lon' and 'longitude'"),
        ("title\nlon,lat,t\n1,2,3\n1,20N,3\n", "line 4: lat is '20N'"),
        ("lon,lat,t\n10,120,3\n", "line 2: the latitude 120"),
        ("lon,lat,t\n10,5,20,5,3\n", "line 2 .* 5 cells"),
        ('lon,lat,t\n1,2,"3\n4,5,6\n', "not well-formed"),
        ("lon;lat;t\n1;2;1.234\n", "line 2: t is '1.234'"),
        ("lon,lat,t\n1,2,3\n1,2,oops\n", "line 3: t is 'oops'"),
        ("lon,lat,name\n1,2,A\n", "no column of numbers"),
        ("lon,lat,u,v\n1,2,3,4\n", r"--field from u \(0\), v \(1\)"),
        ("lon,lat,t\n,2,3\n", "no point has both"),
        ("lon,lat,time,t\n1,2,2020-01-01,3\n1,2,2020-01-02,4\n", "--select time="),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"in.csv: .*{message}"):
        open_map(save(tmp_path, content))


def test_times_and_selected_rows(tmp_path):
    path = save(tmp_path, "lon,lat,Date,Time,t\n1,2,2020-01-01,6:00,3\n1,2,2020-01-02,18:00,4\n")
    assert read_points(path).time.tolist() == ["2020-01-01 6:00", "2020-01-02 18:00"]
    assert read_whole(open_map(path, select={"time": "2020-01-02 18:00"})).tolist() == [[4]]
    assert describe(path)[1] == "map: 2 points"


def test_output_keeps_the_cells_and_the_dialect(tmp_path):
    path = save(tmp_path, b'\xef\xbb\xbfid;lon;lat;T\r\n007;1,50;2;"a;\n\xe9"\r\n =1;;3\r\n')
    write_points(read_points(path), {"t": np.array([0.1, np.nan], "f4"), " =SUM(A1)": np.array([-2.0, 1e-30])}, path)
    assert path.read_bytes() == (
        b'\xef\xbb\xbfid;lon;lat;T;t_;\'=SUM(A1)\r\n007;1,50;2;"a;\n\xe9";0,1;-2,0\r\n =1;;3;;;1e-30\r\n'
    )


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="5,002 fields and levels are past"):
        read_points(save(tmp_path, "lon,lat" + ",x" * 5000))
    with pytest.raises(InputError, match="past the limit of 10,000,000 points"):
        read_points(save(tmp_path, "lon,lat\n" + "\n" * 10_001_000))
    monkeypatch.setattr(point_table, "MAX_CSV_BYTES", 100)
    with pytest.raises(InputError, match="GiB for CSV"):
        read_points(tmp_path / "in.csv")


def test_rows_of_units_and_totals_are_no_points(tmp_path):
    path = save(tmp_path, "id,time,lon,lat,t\n,UTC,degrees_east,degrees_north,K\nA,2020-01-01,1,2,3\nTotal,,1,200,3\n")
    assert_array_equal(read_points(path).lat, [np.nan, 2, np.nan])
    assert (open_map(path).info.columns[0].unit, read_whole(open_map(path)).tolist()) == ("K", [[3]])
