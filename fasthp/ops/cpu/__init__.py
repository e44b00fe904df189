"""The CPU twin of each kernel, with the same signature."""
