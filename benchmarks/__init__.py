"""Speed, parity, scores and survival, measured. docs/results.md has the commands and figures."""

import sys

if not any(each.startswith("benchmarks.peers.") for each in sys.orig_argv):
    import official

    official._set_defaults(TF_ENABLE_ONEDNN_OPTS="1")  # as in a main; a peer keeps its own default
