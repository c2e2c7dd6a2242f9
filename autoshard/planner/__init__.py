"""Hardware, and what a partitioned step costs on it."""
