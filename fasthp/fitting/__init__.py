"""Fitting a field to a map. fit.py has the stages."""
