"""MLPerf Training logs, and the score of several runs."""
