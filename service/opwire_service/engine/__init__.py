"""The engine: memory, streams and workers. It knows no HTTP."""
