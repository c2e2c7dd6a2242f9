"""From graphs back to JAX functions."""
