"""Datasets that follow the CF conventions: NetCDF, GRIB and xarray."""
