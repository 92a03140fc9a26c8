"""Linear algebra, special functions and random draws."""
