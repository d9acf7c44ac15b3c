"""What outlives a command. A change here is a change of a stored format."""
