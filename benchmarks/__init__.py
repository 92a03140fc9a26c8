"""Times opwire, through a server, beside its peers. Run it with `python -m benchmarks`."""
