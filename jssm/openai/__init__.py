"""OpenAI's protocol: its requests as jobs for an `Engine`, and the results as its responses."""
