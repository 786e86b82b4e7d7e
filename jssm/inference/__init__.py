"""Running a model: feeding it tokens, sampling, generating and scoring."""
