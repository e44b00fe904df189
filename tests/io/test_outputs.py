import os

import pytest

from fasthp.errors import InputError
from fasthp.io.files import atomic_output, check_output


def make_store(path, text="old"):
    path.mkdir()
    (path / "zarr.json").write_text(text)
    return path


def make_file(path, text="old"):
    path.write_text(text)
    return path


def text_of(path):
    return (path / "zarr.json" if path.is_dir() else path).read_text()


@pytest.mark.parametrize("make", [make_file, make_store])
def test_replacing_needs_overwrite(tmp_path, make):
    check_output(tmp_path / "out", overwrite=False)
    check_output(make(tmp_path / "out"), overwrite=True, inputs=[tmp_path / "absent"])
    with pytest.raises(InputError, match="--overwrite"):
        check_output(tmp_path / "out", overwrite=False)


def test_an_input_is_never_an_output(tmp_path):
    file, store = make_file(tmp_path / "in.fits"), make_store(tmp_path / "in.zarr")
    inner = make_file(make_store(tmp_path / "outer.zarr") / "in.fits")
    (tmp_path / "soft").symlink_to(file)
    (tmp_path / "hard").hardlink_to(file)
    (tmp_path / "into").symlink_to(store)
    for name in ("in.fits", "soft", "hard", "in.zarr", "in.zarr/new.fits", "into/zarr.json", "outer.zarr"):
        with pytest.raises(InputError, match="the input"):
            check_output(tmp_path / name, overwrite=True, inputs=[file, store, inner])


def test_places_that_cannot_be_written(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not a Zarr store"):
        check_output(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="not a Zarr store"), atomic_output(tmp_path):
        pass
    with pytest.raises(InputError, match="does not exist"):
        check_output(tmp_path / "absent" / "out", overwrite=True)
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod would not stop a superuser
    with pytest.raises(InputError, match="not writable"):
        check_output(tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("make_old", [make_file, make_store])
@pytest.mark.parametrize("make_new", [make_file, make_store])
def test_swap_on_success_only(tmp_path, make_old, make_new):
    path = make_old(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as temporary:
        make_new(temporary, "half")
        raise KeyboardInterrupt
    assert (text_of(path), list(tmp_path.iterdir())) == ("old", [path])
    with atomic_output(path) as temporary:
        make_new(temporary, "new")
    assert (text_of(path), list(tmp_path.iterdir())) == ("new", [path])
    assert path.stat().st_mode == make_new(tmp_path / "ordinary").stat().st_mode


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(make_file(tmp_path / "real"))
    with atomic_output(tmp_path / "link") as temporary:
        make_file(temporary, "new")
    assert text_of(tmp_path / "real") == "new"
