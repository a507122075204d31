"""WebAssembly controllers run here, each request's in a confined process of its own."""
