"""What a plan says, and how it is shown."""
