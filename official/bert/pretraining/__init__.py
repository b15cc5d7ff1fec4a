"""The examples, records and MLPerf rules of run_pretraining."""
