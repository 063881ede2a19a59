"""The HTTP APIs on `--openai-port`. Each translates its body into the one request schema, and the answer back.

app          the routes, and `headers` for the request's id and CORS
completions, responses, messages, tokens   the APIs, whose bodies are built from `shapes`
translation  the chat completion that a body of Responses or Messages becomes
blocks       an answer as thoughts, texts and calls, for the two APIs that stream it so
generation   the requests to the public model that a body comes to, and their tensors
upstream     the calls to Triton
responding   sends an answer, or one of the `errors`
"""
