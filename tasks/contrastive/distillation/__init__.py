"""`--teacher`: a smaller student learns to give the embeddings that a teacher has stored."""
