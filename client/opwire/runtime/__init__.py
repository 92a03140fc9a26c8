"""The client's connection to an engine: contexts, streams, batching and transports."""
