"""What opwire is timed against."""
