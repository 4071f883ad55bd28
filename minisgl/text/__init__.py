"""Text in and text out: tokenizers, chat templates, detokenizing and stop strings."""
