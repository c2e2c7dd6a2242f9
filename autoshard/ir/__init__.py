"""The small program representation that all passes read and write."""
