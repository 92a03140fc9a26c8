"""The public functions of the namespace, by subject."""
