"""The server of `samestep serve`: a search page, and the same over HTTP. It needs the `serve` extra."""
