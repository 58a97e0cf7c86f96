"""Readers of label files and tables, and writers of predictions."""
