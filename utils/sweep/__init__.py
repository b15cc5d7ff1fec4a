"""`python -m official sweep`: one run for each combination of settings and each seed."""
