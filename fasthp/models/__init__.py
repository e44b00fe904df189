"""Encodings, networks and the model file."""
