"""Speed and survival, measured. docs/results.md has the commands and the figures."""
