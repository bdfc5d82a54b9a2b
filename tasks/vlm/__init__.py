"""Vision-language models that caption, answer and detect: PaliGemma, chat models, and new ones made of two parts."""
