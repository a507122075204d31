"""How Laneway starts and confines its child processes, and the messages that it sends them."""
