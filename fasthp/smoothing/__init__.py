"""What lies between the data: gaps, finer grids and the times between steps."""
