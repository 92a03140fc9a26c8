"""Native sparse attention: attention to compressed keys picks blocks of the original ones."""
