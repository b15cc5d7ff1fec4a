"""Reads texts and their labels, and batches sequences."""
