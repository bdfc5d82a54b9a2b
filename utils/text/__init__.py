"""Text on its way in and out: encodings, compression, YAML, spreadsheets, the terminal and fonts."""
