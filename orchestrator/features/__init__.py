"""From images and tables to the vectors that models read."""
