"""To and from 8-bit and 4-bit numbers."""
