"""The reference Llama, its data, and the loop that trains it."""
