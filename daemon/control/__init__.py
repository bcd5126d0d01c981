"""The control protocol: messages, authentication and request handling."""
