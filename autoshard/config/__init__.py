"""YAML configs: a mesh, its strategies, and what `autoshard train` runs on them."""

from autoshard.config.loading import Config, load_config

__all__ = ["Config", "load_config"]
