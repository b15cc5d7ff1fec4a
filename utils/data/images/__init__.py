"""Decodes, transforms and batches images."""
