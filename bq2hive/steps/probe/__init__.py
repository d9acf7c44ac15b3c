"""Finds out which files this Hive reads right."""
