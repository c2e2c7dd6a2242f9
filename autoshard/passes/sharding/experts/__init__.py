"""Expert parallelism: each device has some of the experts, and tokens come to them."""
