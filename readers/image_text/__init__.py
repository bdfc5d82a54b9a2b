"""Images with captions, prompts or chats, from the files that users have."""
