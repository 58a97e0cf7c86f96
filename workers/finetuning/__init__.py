"""Training a backbone: what one data-parallel worker does."""
