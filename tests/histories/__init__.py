"""Random histories of one table, and a model of the rows that Hive must hold after each step."""
