"""Workers' part in embedding and reranking."""
