"""Compares what Hive reads with what the source gave."""
