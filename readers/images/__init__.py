"""Image files, for every task that reads them."""
