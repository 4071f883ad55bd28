"""BERT and XLM-RoBERTa: encoders for embedding and reranking, which keep no KV cache."""
