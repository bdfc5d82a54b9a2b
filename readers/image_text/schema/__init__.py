"""What a table's columns and cells mean, and the rows that every format is turned into."""
