"""Compression of maps into .fhz files."""
