"""The files of archives, NumPy and EEG recorders, and those that lie beside them."""
