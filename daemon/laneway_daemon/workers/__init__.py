"""The worker processes: starting them, feeding them plans, and replacing them."""
