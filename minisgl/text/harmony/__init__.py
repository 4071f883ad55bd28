"""Harmony, the format of gpt-oss: a reply is a series of messages, each with a channel and a recipient."""
