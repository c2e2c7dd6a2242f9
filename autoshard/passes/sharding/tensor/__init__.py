"""Tensor parallelism with no names, and its split of the sequence between blocks."""
