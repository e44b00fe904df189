"""Fitting a model to a map."""
