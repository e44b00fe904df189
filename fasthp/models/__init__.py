"""Models, and their file."""

PRECISIONS = ("float32", "float16", "int8")  # of a stored grid, from the largest to the smallest
