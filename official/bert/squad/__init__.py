"""The data and the answers of run_squad."""
