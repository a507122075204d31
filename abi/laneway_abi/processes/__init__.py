"""Laneway starts and confines its child processes, and sends them the messages defined here."""
