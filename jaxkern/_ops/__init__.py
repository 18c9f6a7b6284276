"""The built-in ops: a public function, its plain definition, and its declaration."""
