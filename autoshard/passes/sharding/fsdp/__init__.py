"""FSDP: where state is stored, and when its shards are gathered and its gradients reduced."""
