"""Side-by-side measurements against plain JAX."""
