"""The opwire server: an engine that runs batches, and the HTTP interface to it."""
