"""Saves and restores sharded state."""
