"""The files of NumPy and of EEG recorders, and those that lie beside them."""
