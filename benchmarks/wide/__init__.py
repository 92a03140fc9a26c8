"""Times every public function on small and large inputs, and reports those that fall behind."""
