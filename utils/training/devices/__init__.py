"""Chooses the devices and the workers, and feeds each its share of a batch."""
