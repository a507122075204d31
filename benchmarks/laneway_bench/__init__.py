"""The `laneway-bench` harness. Its command line and its JSON are its interface."""
