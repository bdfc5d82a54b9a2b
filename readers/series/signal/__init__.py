"""A recording's samples, and what is done to them: channels, filters, events and windows."""
