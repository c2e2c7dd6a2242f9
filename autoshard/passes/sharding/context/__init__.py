"""Context parallelism: the sequence split over an axis."""
