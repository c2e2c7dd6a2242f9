"""Turns a graph and its layout into one device's program."""
