"""Every statement and query, as text."""
