"""Models, and their file."""

PRECISIONS = ("float32", "float16", *(f"int{bits}" for bits in range(8, 1, -1)))  # of a stored grid, largest first
