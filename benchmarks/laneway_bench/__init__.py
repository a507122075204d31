"""This package is `laneway-bench`. Only its command line and its JSON are public."""
