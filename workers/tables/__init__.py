"""What tasks do with the features of a table: scaling, and boosted trees."""
