"""What a table's cells hold: numbers, labels and times, however they are spelled."""
