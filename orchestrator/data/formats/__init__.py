"""One reader a file format. Each gives a `Sheet`, and leaves the meaning of columns open."""
