"""Copies staged files to the cluster."""
