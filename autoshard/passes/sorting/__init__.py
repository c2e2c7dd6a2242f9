"""Rows in a sorted order: proves that it changes nothing, and then sorts on each device."""
