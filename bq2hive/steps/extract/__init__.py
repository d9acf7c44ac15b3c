"""Reads rows and writes them as files or as text."""
