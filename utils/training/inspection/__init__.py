"""Looks inside a traced model_fn, for mistakes, for each example's loss, and for hooks."""
