"""The parts of the driver: its checks, its evaluations, its outputs and result.json."""
