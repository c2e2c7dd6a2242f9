"""Orders and fuses the collectives of a per-device program."""
