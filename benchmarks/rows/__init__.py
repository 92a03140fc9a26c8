"""Each module has a `rows()` that yields `Row`s."""
