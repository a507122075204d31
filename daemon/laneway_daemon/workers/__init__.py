"""The daemon starts its worker processes, sends them plans, and replaces those that die."""
