"""Errors of a model, and the classical methods that it must beat."""
