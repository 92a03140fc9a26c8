"""Calls by name: any public function in one request."""
