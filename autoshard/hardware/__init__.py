"""Chips, their links, and virtual devices to plan for."""
