"""The fixed heads: features without parameters, and the ridge regressions that are fitted to them."""
