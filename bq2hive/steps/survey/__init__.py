"""Finds out what BigQuery and Hive hold."""
