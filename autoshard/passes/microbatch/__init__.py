"""Exact gradient accumulation, from a program that was partitioned over time as well."""
