"""Jobs of several processes: starting, agreeing on a program, and bringing the batch."""
