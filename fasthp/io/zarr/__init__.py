"""Zarr stores, and the converter."""
