"""Geometry of grids on the sphere."""
