"""Single-device training jobs with no sharding code, and hand-sharded baselines."""
