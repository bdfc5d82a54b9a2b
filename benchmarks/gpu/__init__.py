"""`make gpu-report`: the checks and the speed of a GPU, with no network and no data."""
