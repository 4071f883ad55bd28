"""Text in and text out: tokenizers, chat templates, grammars, detokenizing, stop strings and parsers."""
