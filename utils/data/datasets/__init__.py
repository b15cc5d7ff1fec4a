"""Finds and reads datasets: the standard ones, class folders, lists of images and shards."""
