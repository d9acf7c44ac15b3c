"""Values in Arrow: their shapes, their texts, and which of them a Hive may misread."""
