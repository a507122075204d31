"""This package is the `laneway` command."""
