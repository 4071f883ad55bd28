"""Embeddings as at OpenAI, reranking as at Cohere, and scores as in vLLM."""
