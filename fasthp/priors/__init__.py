"""What is assumed of a field where there are no data: in gaps, between pixels and between steps. Tensors in and out."""
