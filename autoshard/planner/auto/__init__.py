"""Chooses strategies: sketches every layout cheaply, then plans the best few in full."""
