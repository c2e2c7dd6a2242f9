"""The liveness and time of a per-device graph on some hardware. Passes may call it."""
