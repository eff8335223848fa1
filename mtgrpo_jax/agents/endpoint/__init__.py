"""The OpenAI and Anthropic endpoint through which a user's agent calls the model."""
