"""What a table's columns are: their names, their kinds and their roles."""
