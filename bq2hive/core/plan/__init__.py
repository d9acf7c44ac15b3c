"""What to do to a table, whether that is safe, and the statements that do it."""
