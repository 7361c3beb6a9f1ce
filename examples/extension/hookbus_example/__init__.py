"""A sink, a plugin and an adapter, in a package of their own."""
