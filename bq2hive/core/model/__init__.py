"""Tables, types and names, on BigQuery's side and on Hive's."""
