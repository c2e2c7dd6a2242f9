"""The compiler's passes, from a captured graph to a per-device one."""
