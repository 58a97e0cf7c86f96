"""A sparse linear SVM for each label, with an optional router over clusters of labels."""
