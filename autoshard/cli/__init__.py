"""The `autoshard` command, and the reference model and data that its configs name."""
