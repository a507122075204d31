"""The daemon's side of controllers stores their modules, and runs requests under them.

A controller is a client's WebAssembly program that directs a reply. Each running copy of one is a
guest, and guests run in processes of their own.
"""
