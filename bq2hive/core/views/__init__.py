"""Turns a GoogleSQL query into HiveQL that means the same, or says why it cannot."""
