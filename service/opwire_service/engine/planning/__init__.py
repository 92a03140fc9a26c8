"""Turns batches and programs into steps."""
