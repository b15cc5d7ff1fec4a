"""Speed, parity, scores and survival, measured. docs/results.md has the commands and figures."""
