"""The transport to a server, and the routes that it uses."""
