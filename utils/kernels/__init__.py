"""Compiled CPU kernels, and the rewriting of a traced graph that puts them to use."""
