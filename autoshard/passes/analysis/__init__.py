"""Questions that several passes ask of a step. Nothing here changes a graph."""
