"""Runs steps: jobs, streams and workers."""
