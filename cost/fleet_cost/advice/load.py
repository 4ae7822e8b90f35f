"""Load counts output tokens, and uncached input tokens at a weight."""

# What an uncached input token costs against an output token: the estimate, and its plausible ends.
INPUT_WEIGHT = 0.25
INPUT_WEIGHTS = (0.1, 0.5)
