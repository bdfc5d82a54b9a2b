"""What is done to recordings once they are read: channels, filters, events and windows."""
