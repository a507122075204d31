"""This engine runs a GGUF on llama.cpp. It needs the extra `gguf`."""
