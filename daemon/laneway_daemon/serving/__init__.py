"""A request's way from a front door to the workers, and its answers' way back."""
