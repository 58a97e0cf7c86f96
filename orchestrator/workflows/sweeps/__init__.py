"""Many recipes tried on one set of features and one validation split."""
