"""Decides a placement for each value of the whole step."""
