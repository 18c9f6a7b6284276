"""The built-in ops, by family. A family has the same name in ffi/ops, _bench and tests/ops."""
