"""Calls: placing arguments, running programs and handing state back."""
