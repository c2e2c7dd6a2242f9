"""Chooses strategies: sketches every layout cheaply, then plans the best few in full.

As an attribute, `autoshard.search` is the public function. Import from this package with `from`.
"""
