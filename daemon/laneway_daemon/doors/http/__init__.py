"""The HTTP front door. Each dialect is a thin translation onto the Backend's requests."""
