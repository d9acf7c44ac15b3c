"""`doctor --canary`: tries what bq2hive assumes about Google on tiny tables in the user's own project."""
