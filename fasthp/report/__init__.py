"""The report: one pass compares a result with its input, and one HTML page shows how they differ."""
