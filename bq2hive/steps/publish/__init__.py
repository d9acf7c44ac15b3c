"""Changes what Hive shows, under a lease."""
