"""The HTTP front door translates each dialect onto the Backend's requests and answers."""
