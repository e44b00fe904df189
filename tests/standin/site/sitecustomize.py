"""With this folder on PYTHONPATH, every Python process starts on the stand-in GPU."""

from tests.standin.gpu import install

install()
