"""What a run folder records: its files, its data, its evaluations and its model's code."""
