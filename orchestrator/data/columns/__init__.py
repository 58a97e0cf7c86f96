"""What each column of a `Sheet` is for, and how the cells of each kind are read."""
