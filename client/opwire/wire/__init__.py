"""The messages and errors that a client and a server exchange."""
