"""Readers and input pipelines."""
