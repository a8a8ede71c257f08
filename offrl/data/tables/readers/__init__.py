"""The kinds of table file. Each gives batches of rows, and leaves what the cells mean to the package above."""
