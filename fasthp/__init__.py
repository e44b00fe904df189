"""Fast neural fields on the sphere."""

__version__ = "0.1.0"
