"""OpenAI's chat completions and text completions. The other chat APIs translate into the body of the first."""
