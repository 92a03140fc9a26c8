"""The HTTP and WebSocket interface to an engine."""
