"""Serving takes a request from a front door to the workers, and brings its answers back."""
