"""Pipelines: one program for each stage and kind of task, and the order in which they run."""
